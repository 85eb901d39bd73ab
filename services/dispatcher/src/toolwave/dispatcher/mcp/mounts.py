"""The tools of all the mounted MCP servers, under names of ours."""

import asyncio
import fnmatch
import hashlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from mcp import types

from toolwave.common.jsontext import brief
from toolwave.common.settings import Settings
from toolwave.dispatcher.effects import ANY_FOLDER, EffectTemplate
from toolwave.dispatcher.mcp.config import read_servers
from toolwave.dispatcher.mcp.server import MOUNTED, McpServer
from toolwave.dispatcher.mcp.tool import McpTool
from toolwave.dispatcher.tool import Effect, ToolSpec
from toolwave.dispatcher.toolbox import Entry, check_fields, exclusive_by_name

log = logging.getLogger("toolwave")

_UNSAFE = re.compile("[^A-Za-z0-9_-]")
_MAX_NAME_CHARS = 64
"""OpenAI's limit."""


class Mounts:
    def __init__(self, settings: Settings, path: Path, on_change: Callable[[], None]) -> None:
        self._settings, self._on_change = settings, on_change
        self._configs, self._file_problems = (
            ({}, []) if MOUNTED in os.environ else read_servers(path)
        )
        for problem in self._file_problems:
            log.warning("%s", problem)
        self._servers: dict[str, McpServer] = {}
        self._made: dict[tuple[str, str], tuple[types.Tool, Entry | str]] = {}
        self.entries: list[Entry] = []
        self.withheld: dict[str, str] = {}
        self.problems = list(self._file_problems)

    async def start(self) -> None:
        settings = self._settings
        for name, config in self._configs.items():
            log_file = settings.state_dir / "mcp" / f"{_safe(name)}.log"
            patience_s = settings.mcp_start_timeout_ms / 1000
            self._servers[name] = McpServer(name, config, log_file, patience_s, self._gather)
        await asyncio.gather(*(server.settled() for server in self._servers.values()))
        names = [*(entry.spec.name for entry in self.entries), *self.withheld]
        for pattern in settings.effects:
            if not (fnmatch.filter(names, pattern) or self.problems):
                log.warning("[effects.%s] matches no tool; names are SERVER__TOOL", brief(pattern))

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))

    def _gather(self) -> None:
        earlier, self._made = self._made, {}
        self.entries, self.withheld, self.problems = [], {}, list(self._file_problems)
        for name, server in self._servers.items():
            for tool in server.tools:
                # An entry is kept while its tool is the same, since its cap counts its calls.
                known = earlier.get((name, tool.name))
                made = known[1] if known and known[0] == tool else self._entry(name, server, tool)
                self._made[name, tool.name] = tool, made
                if isinstance(made, str):
                    self.problems.append(made)
                elif self._settings.mcp_read_only and not made.spec.effect.read_only:
                    why = "is not read-only; the user can turn it on with --allow write"
                    self.withheld[made.spec.name] = why
                else:
                    self.entries.append(made)
            if server.problem:
                self.problems.append(server.problem)
                pattern = f"{_UNSAFE.sub('_', name)}__*"
                self.withheld[pattern] = f"is not here, because {server.problem}"
        self._on_change()

    def _entry(self, server_name: str, server: McpServer, tool: types.Tool) -> Entry | str:
        settings, name = self._settings, _safe(f"{server_name}__{tool.name}")
        read_only = tool.annotations is not None and tool.annotations.read_only_hint
        effect, cap, timeout_ms = Effect(("*",) if read_only else ()), None, None
        for pattern, declared in settings.effects.items():
            if fnmatch.fnmatchcase(name, pattern):
                cap, timeout_ms = declared.max_concurrent, declared.timeout_ms
                if declared.reads is not None or declared.writes is not None:
                    effect = Effect(declared.reads or (), declared.writes or ())
                break
        exclusive = exclusive_by_name(name, settings) or exclusive_by_name(tool.name, settings)
        schema = {"type": "object"} | tool.input_schema
        spec = ToolSpec(name, tool.description or "", schema, effect, exclusive, cap, timeout_ms)
        cwd = self._configs[server_name].cwd
        folder = os.path.realpath(cwd) if cwd else ANY_FOLDER
        try:
            check_fields(EffectTemplate(effect), schema)
            return Entry(spec, McpTool(spec, server, tool.name, folder, settings.stop_grace_ms))
        except ValueError as error:
            problem = f"the tool {brief(tool.name)} of {server.title} is left out: {error}"
            log.warning("%s", problem)
            return problem


def _safe(name: str) -> str:
    """A name that every provider takes. One that had to change gets a digest, to stay apart."""
    plain = _UNSAFE.sub("_", name)
    if plain == name and len(name) <= _MAX_NAME_CHARS:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{plain[: _MAX_NAME_CHARS - 7]}_{digest}"
