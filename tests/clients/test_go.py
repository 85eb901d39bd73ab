"""The Go module: its own tests on real servers, its example, and its use from another folder."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from tests.budget.backend import Backend
from tests.budget.histories import document
from tests.budget.test_compacting_proxy import LONG, NOTES, is_summary
from tests.processes import ROOT

# With an empty cache, Go first compiles gRPC, and once more for the race detector.
pytestmark = [pytest.mark.components, pytest.mark.timeout(600)]

MODULE, EXAMPLE = ROOT / "clients/go", ROOT / "examples/go"
# Go keeps its user's settings there, and the tests move that folder.
GOENV = {name: os.environ.get(name, "") for name in ["XDG_CONFIG_HOME"]}


def go(folder, *arguments, **env) -> str:
    command = ["go", "-C", folder, *arguments]
    done = subprocess.run(command, env=os.environ | GOENV | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_example_runs(folder, server):
    lines = go(folder, "run", ".", TOOLWAVE_ADDRESS=server.address).splitlines()
    assert [line.split()[1] for line in lines] == ["failed", "ok", "skipped", "ok"]
    assert "rent has only 100" in lines[0]
    assert "Not executed" in lines[2]
    assert lines[3].endswith(" 80")


def test_the_example(shared_server):
    assert_example_runs(EXAMPLE, shared_server)


def test_the_module_outside_the_checkout(shared_server, tmp_path):
    shutil.copytree(MODULE, tmp_path / "toolwave")
    (agent := tmp_path / "agent").mkdir()
    shutil.copy(EXAMPLE / "main.go", agent)
    go(agent, "mod", "init", "example.com/agent")
    go(agent, "mod", "edit", "-replace", "toolwave=../toolwave")
    go(agent, "mod", "tidy")
    assert_example_runs(agent, shared_server)


async def test_the_modules_own_tests(start, tmp_path):
    compact = ("--action", "compact", "--hard-ceiling-tokens", 4000)
    server = start("serve", *compact, "--log-format", "json")
    (log,) = tmp_path.glob("*.log")
    ageing = start("serve", "dispatcher", "--max-stream-age-ms", 300)
    (history := tmp_path / "long.json").write_text(json.dumps(document("chat", LONG)))
    async with Backend() as backend:
        backend.say = lambda seen: NOTES if is_summary(seen) else "ok"
        given = {
            "TEST_SERVER": server.address,
            "TEST_SERVER_LOG": str(log),
            "TEST_AGEING_SERVER": ageing.address,
            "TEST_BACKEND": backend.url,
            "TEST_LONG_HISTORY": str(history),
        }
        arguments = ("test", "-race", "-count=1", "-timeout=100s", "-v", ".")
        said = await asyncio.to_thread(go, MODULE, *arguments, **given)
    assert "--- PASS: TestALongHistoryIsCompactedOnce" in said
    assert {seen.headers["Authorization"] for seen in backend.seen} == {"Bearer k"}
