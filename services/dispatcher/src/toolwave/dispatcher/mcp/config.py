"""Reads the `mcpServers` JSON that MCP hosts use."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from toolwave.common import jsontext
from toolwave.common.jsontext import brief
from toolwave.wire.errors import ToolwaveError

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]+)(?::-([^}]*))?\}")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "npx", "args": ["..."]}}}'


class ServerConfig(msgspec.Struct, frozen=True):
    """Hosts add keys of their own, which are passed over."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""


def read_servers(path: Path) -> tuple[dict[str, ServerConfig], list[str]]:
    """Return the servers that can be used, and what is wrong with the rest."""
    try:
        data = path.read_bytes()
        document = jsontext.loads(data.decode(json.detect_encoding(data)), str(path))
    except OSError as error:
        return {}, [f"cannot read {path}: {error.strerror}; check --mcp-config"]
    except UnicodeDecodeError:
        return {}, [f"{path} is not UTF-8; save it as UTF-8"]
    except ToolwaveError as error:
        return {}, [error.message.partition("; ")[0] + "; correct the file"]
    match document:
        case {"mcpServers": dict(listed)} | {"servers": dict(listed)}:
            pass
        case _:
            return {}, [f"{path} lists no servers; it should look like {_EXAMPLE}"]
    servers, problems = {}, []
    for name, raw in listed.items():
        try:
            if server := _server(raw):
                servers[name] = server
        except ValueError as error:
            problems.append(f"the MCP server {brief(name)} in {path} is left out: {error}")
    return servers, problems


def _server(raw: Any) -> ServerConfig | None:
    if not isinstance(raw, dict):
        raise ValueError(f"it must be an object, as in {_EXAMPLE}")
    if raw.get("disabled") is True or raw.get("enabled") is False:
        return None
    known = {key: raw[key] for key in ServerConfig.__struct_fields__ if raw.get(key) is not None}
    known["url"] = raw.get("url") or raw.get("serverUrl") or raw.get("httpUrl") or ""
    server = msgspec.convert(_expanded(known), ServerConfig)
    if not (server.command or server.url.startswith(("http://", "https://"))):
        raise ValueError("give it a `command`, or a `url` that starts with http:// or https://")
    # The file that a host uses lists toolwave too, which would then mount itself without end.
    words = [os.path.basename(word) for word in (server.command, *server.args)]
    return None if "toolwave" in words and "mcp" in words else server


def _expanded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    if isinstance(value, str):
        return _VARIABLE.sub(_variable, value)
    return str(value) if isinstance(value, int | float) else value


def _variable(found: re.Match[str]) -> str:
    if (value := os.environ.get(found[1], found[2])) is None:
        raise ValueError(f"it uses the variable {brief(found[1])}, which is not set; set it")
    return value
