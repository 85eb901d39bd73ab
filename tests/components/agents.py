"""Real coding agents, headless, set up as in docs/agents.md and kept off the network."""

import asyncio
import contextlib
import json
import os
import signal
from pathlib import Path

from tests.components import installed
from tests.scripted_model import Call


class CodingAgent:
    """`url` is the model's, without /v1. `config` is merged into the agent's own settings."""

    def __init__(self, home: Path, folder: Path, url: str, config=None, env=None):
        self.home, self.folder, self._url = home, folder, f"{url}/v1"
        self.config, self._env, self._asked = config or {}, env or {}, False
        home.mkdir(parents=True, exist_ok=True)

    async def ask(self, prompt: str, patience_s=60) -> str:
        """Run to the final answer. A second prompt goes on with the same conversation."""
        answer = await asyncio.wait_for(self._answer(prompt), patience_s)
        self._asked = True
        return answer

    async def _run(self, program, *arguments, env) -> list[dict]:
        # Nothing else is inherited, so the developer's keys and settings stay out of it.
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home)} | env | self._env
        out, log = self.home / "stdout", self.home / "stderr"
        with out.open("wb") as stdout, log.open("wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                installed(f"bin/{program}"),
                *arguments,
                cwd=self.folder,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        assert process.returncode == 0, out.read_text()[-2000:] + log.read_text()[-2000:]
        return [json.loads(line) for line in out.read_text().splitlines()]


class OpenCode(CodingAgent):
    """It speaks Chat, unless `config` gives `provider.toolwave.npm` another package."""

    @staticmethod
    def shell(command: str) -> Call:
        return Call("bash", {"command": command, "description": "Run a command"})

    async def _answer(self, prompt):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self._url, "apiKey": "unused"},
            "models": {"m": {}},
        }
        config = {
            "provider": {"toolwave": provider},
            "model": "toolwave/m",
            "enabled_providers": ["toolwave"],
            "compaction": {"auto": False, "prune": False},
            "share": "disabled",
        }
        settings = self.home / ".config/opencode"
        # It has no switch for fetching its plugin kit from npm, but skips that if these exist.
        (settings / "node_modules").mkdir(parents=True, exist_ok=True)
        lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        (settings / "package-lock.json").write_text(json.dumps(lock))
        (settings / "opencode.json").write_text(json.dumps(_merged(config, self.config)))
        off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "PROJECT_CONFIG")
        events = await self._run(
            "opencode",
            *("run", "--format", "json", *(["--continue"] if self._asked else []), prompt),
            env={f"OPENCODE_DISABLE_{name}": "1" for name in off},
        )
        return [event["part"]["text"] for event in events if event["type"] == "text"][-1]


class Codex(CodingAgent):
    """It speaks Responses."""

    @staticmethod
    def shell(command: str) -> Call:
        return Call("exec_command", {"cmd": command, "login": False})

    async def _answer(self, prompt):
        off = ("apps", "plugins", "remote_plugin", "daemon_auto_start", "daemon_updates")
        provider = {"name": "toolwave", "base_url": self._url, "env_key": "MODEL_API_KEY"}
        config = {
            "model": "m",
            "model_provider": "toolwave",
            "model_providers": {"toolwave": provider},
            # Its sandbox needs namespaces that many containers lack; the test writes each command.
            "sandbox_mode": "danger-full-access",
            "approval_policy": "never",
            "check_for_update_on_startup": False,
            "web_search": "disabled",
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "otel": {"metrics_exporter": "none"},
            "features": dict.fromkeys(off, False),
        }
        (self.home / ".codex").mkdir(exist_ok=True)
        lines = _assignments(_merged(config, self.config))
        (self.home / ".codex/config.toml").write_text("\n".join(lines))
        events = await self._run(
            "codex",
            *("exec", "--json", "--strict-config", "--skip-git-repo-check"),
            *(["resume", "--last"] if self._asked else []),
            prompt,
            env={"MODEL_API_KEY": "unused"},
        )
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]


def _merged(base, more):
    if not (isinstance(base, dict) and isinstance(more, dict)):
        return more
    return base | {key: _merged(base.get(key), value) for key, value in more.items()}


def _assignments(table, prefix=""):
    """TOML with dotted keys. Its strings, numbers, booleans and lists of those read as JSON's."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _assignments(value, f"{prefix}{json.dumps(key)}.")
        else:
            yield f"{prefix}{json.dumps(key)} = {json.dumps(value)}"
