"""The TypeScript client as its users get it. test_scenarios.py has what all clients share."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

from tests.budget.backend import Backend
from tests.components import free_ports
from tests.processes import ROOT, TOOLWAVE, wait_for
from tests.scripted_model import Call, ScriptedModel

pytestmark = pytest.mark.components

CLIENT = ROOT / "clients/typescript"
STATUSES = ["failed", "ok", "skipped", "ok"]
HELD_OPEN = """
import { createInterface } from "node:readline";
import { Dispatcher, tool } from "./build/src/index.js";
const dispatcher = await Dispatcher.connect({ tools: [tool({ name: "t", run: () => "ran" })] });
for await (const line of createInterface(process.stdin)) {
  if (line === "close") await dispatcher.close();
  console.log(line === "close" ? "closed" : (await dispatcher.runTools([{ tool: "t" }])).ok);
}
"""


@pytest.fixture(autouse=True)
def _toolwave_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(TOOLWAVE).parent}:{os.environ['PATH']}")
    for name in ("audit", "fund", "update_notifier"):
        monkeypatch.setenv(f"npm_config_{name}", "false")
    monkeypatch.setenv("npm_config_prefer_offline", "true")


async def run(*command, cwd=CLIENT, **env) -> subprocess.CompletedProcess:
    options = {"cwd": cwd, "env": os.environ | env, "capture_output": True, "text": True}
    done = await asyncio.to_thread(subprocess.run, command, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def statuses(output: str) -> list[str]:
    return re.findall(r"^call_\d \w+ (\w+)", output, re.MULTILINE)


@pytest.mark.timeout(300)
async def test_the_example_from_a_fresh_clone_and_from_the_packed_package(shared_server, tmp_path):
    unbuilt = shutil.ignore_patterns("node_modules", "build")
    for part in ("clients/typescript", "examples/typescript"):
        shutil.copytree(ROOT / part, tmp_path / "clone" / part, ignore=unbuilt)
    example = tmp_path / "clone/examples/typescript"
    await run("npm", "install", cwd=example)
    await run("node_modules/.bin/tsc", cwd=example)  # Node.js runs it without checking its types.
    done = await run("npm", "start", cwd=example, TOOLWAVE_ADDRESS=shared_server.address)
    assert statuses(done.stdout) == STATUSES
    assert "Not executed" in done.stdout

    (app := tmp_path / "app").mkdir()
    await run("npm", "pack", "--ignore-scripts", "--pack-destination", app)
    shutil.copy(example / "turn.ts", app / "turn.mts")
    shutil.rmtree(tmp_path / "clone")
    (app / "package.json").write_text("{}")
    await run("npm", "install", *app.glob("*.tgz"), "zod@4", cwd=app)
    done = await run("node", "turn.mts", cwd=app)
    assert (statuses(done.stdout), done.stderr) == (STATUSES, "")


async def test_the_client_with_the_real_sdks():
    turn = ["On it.", Call("save", {"text": "é"}), Call("load", {})]
    async with ScriptedModel(lambda seen: turn) as model:
        done = await run("node", "build/test/client.test.js", MODEL_URL=model.url)
    assert len(model.seen) == 7, done.stdout


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_its_own_server_comes_back_and_is_never_left_behind(ending):
    def ask(line):
        print(line, file=node.stdin, flush=True)
        return node.stdout.readline().strip()

    def server():
        (pid,) = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split()
        return int(pid)

    def is_gone(pid):
        try:
            return ") Z " in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return True

    command = ["node", "--input-type=module", "--eval", HELD_OPEN]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=CLIENT, **pipes) as node:
        try:
            assert ask("run") == "true"
            last = server()
            if ending == "close":
                os.kill(last, signal.SIGKILL)
                assert ask("run") == "true"
                last = server()
                assert (ask("close"), is_gone(last)) == ("closed", True)
        finally:
            node.kill()
    wait_for(lambda: is_gone(last))


def wordy(seen):
    asked = seen.json["messages"][-1]["content"]
    return f"{asked} " * 400 if asked.startswith("question") else "GIST"


async def converse(address, backend, turns, **env):
    backend.say = wordy
    done = await run("node", "build/test/conversation.js", address, backend.url, str(turns), **env)
    said = json.loads(done.stdout)
    assert said["replies"] == [f"question {turn} " * 400 for turn in range(turns)]
    return said["report"], done.stderr


COMPACTING = {"TOOLWAVE_ACTION": "compact", "TOOLWAVE_HARD_CEILING_TOKENS": "6000"}


async def test_the_budget_measures_and_compacts():
    async with Backend() as backend:
        report, log = await converse("", backend, 8, **COMPACTING)
    assert len(re.findall(r"ceiling [\d,]+ tokens > 6,000 tokens", log)) == 1
    assert len(re.findall(r"compacted \d+ items", log)) == 1
    turns = [seen for seen in backend.seen[1:] if wordy(seen) != "GIST"]
    assert (len(backend.seen), len(turns)) == (10, 8)
    assert all(seen.tokens <= 6000 for seen in turns)
    assert all(b"GIST" in seen.body for seen in turns[-2:])
    assert all("Bearer secret" in seen.headers.values() for seen in backend.seen)
    recorded = [turn["measurement"] for turn in report["sessions"][0]["turns"]]
    assert [(each["inputTokens"], each["cachedTokens"]) for each in recorded] == [
        (seen.tokens, seen.cached) for seen in turns
    ]


async def test_a_refused_compaction_is_sent_as_it_was(start):
    def refuse(seen):
        return web.json_response({}, status=400) if b"GIST" in seen.body else None

    server = start("serve", "budget", env=COMPACTING)
    async with Backend() as backend:
        backend.script = refuse
        _, log = await converse(server.address, backend, 7)
    assert re.search(r'session "talk": ceiling [\d,]+ tokens > 6,000 tokens; compacting now', log)
    assert "compacted" in log
    assert b"GIST" in backend.seen[-2].body
    assert len(backend.seen[-1].json["messages"]) == 13


async def test_model_calls_go_on_with_no_budget_service():
    async with Backend() as backend:
        report, log = await converse(f"127.0.0.1:{free_ports(1)[0]}", backend, 3)
    assert "no budget service answers" in report
    assert log.count("going on unmeasured") == 1
