"""The plugin in the real dsh, headless, against a scripted model."""

import asyncio
import base64
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.components import installed
from tests.processes import ROOT, TOOLWAVE
from tests.scripted_model import Call, ScriptedModel, results, text_of

pytestmark = pytest.mark.components

PLUGIN = ROOT / "clients/dsh/build/src/index.js"
OFF = (
    "session-telemetry-otel",
    "session-log-deepseek",
    "plugin-package-inventory-deepseek",
    "session-title-llm",
)
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
USER = """
export const inject = ["commands"];
export function apply(ctx) {
  const say = (...words) => console.error("user:", JSON.stringify(words));
  ctx.on("tools/pre-execute", (call, next) => {
    const reason = call.arguments.description;
    return reason?.startsWith("ask") ? { kind: "ask", reason } : next();
  });
  ctx.on("approval/request", ({ reason }) => {
    say("asked", reason);
    return reason === "ask: yes" ? "allowed-once" : "rejected";
  });
  ctx.on("tools/result", (_, { error }) => {
    if (error?.info) say("error", error.info);
  });
  ctx.on("tools/pre-execute", async ({ agent, signal, arguments: { description } }, next) => {
    if (description === "report") {
      say("report", (await ctx.commands.execute(agent, "/context-budget", [], signal)).result);
    }
    return next();
  });
}
"""
"""A plugin in the user's place: it answers approvals, and types /context-budget."""


def bash(command, description="run", **more):
    return Call("bash", {"command": command, "description": description, **more})


def step(call, **more):
    return {"tool": call.name, "arguments": call.arguments, **more}


def run_tools(*steps, **options):
    listed = [step(each) if isinstance(each, Call) else each for each in steps]
    return Call("run_tools", {"steps": listed, **options})


def barrier(count):
    """None of these ends until all have started."""
    wait = f"until [ $(ls barrier-* | wc -l) = {count} ]; do sleep 0.05; done"
    return [bash(f"touch barrier-{n}; {wait}; sleep 1; echo met") for n in range(count)]


def is_summary(seen):
    return "compaction" in text_of(seen.json["messages"][-1]["content"]).lower()


@dataclass
class Run:
    log: str
    requests: list

    def text(self, call) -> str:
        return next(found[call.id] for found in map(results, self.requests) if call.id in found)

    def steps(self, call, field="status") -> list:
        return [each[field] for each in json.loads(self.text(call))["steps"]]

    def heard(self, kind) -> list:
        said = map(json.loads, re.findall(r"^user: (.*)", self.log, re.MULTILINE))
        return [what for which, what in said if which == kind]


@pytest.fixture
def dsh(tmp_path, folder):
    """Plays the model's turns in order. `aside` may answer a request in their place."""

    async def run(*turns, aside=lambda seen: None, hold=None, off=(), env=None, **settings) -> Run:
        script = iter(turns)

        def decide(seen):
            turn = aside(seen) or next(script, "done")
            return turn(seen) if callable(turn) else turn

        async with ScriptedModel(decide) as model:
            model.hold = hold
            provider = {
                "api": "openai-completions",
                "baseURL": f"{model.url}/v1",
                "apiKeyEnv": "MOCK_KEY",
                "models": [{"id": "m", "contextWindow": 10**6, "input": ["text", "image"]}],
            }
            (tmp_path / "user.mjs").write_text(USER)
            plugins = [
                {"id": "user", "name": "./user.mjs"},
                {"id": "toolwave", "name": str(PLUGIN), "config": settings or None},
            ]
            patch = [
                *({"id": name, "disabled": True} for name in OFF + off),
                {"id": "llm-pi-ai", "config": {"providers": {"mock": provider}}},
                {"id": "agent-default-model", "config": {"provider": "mock", "model": "m"}},
                {"insert": [{k: v for k, v in each.items() if v} for each in plugins]},
            ]
            (tmp_path / "patch.yml").write_text(json.dumps(patch))
            programs = Path(TOOLWAVE).parent, installed("bubblewrap/bin")
            variables = {
                "PATH": ":".join(map(str, [*programs, os.environ["PATH"]])),
                "HOME": str(tmp_path / "home"),
                "DSH_HOME": str(tmp_path / "home/dsh"),
                "DSH_TELEMETRY_DISABLED": "1",
                "MOCK_KEY": "x",
            }
            process = await asyncio.create_subprocess_exec(
                *(installed("dsh/bin/dsh"), "--profile", "headless"),
                *("--patch", tmp_path / "patch.yml", "go"),
                cwd=folder,
                env=variables | (env or {}),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            try:
                log = (await asyncio.wait_for(process.communicate(), 100))[0].decode()
            finally:
                if process.returncode is None:
                    process.kill()
        assert process.returncode == 0, log
        assert next(script, None) is None, log
        return Run(log, model.seen)

    return run


async def test_run_tools(dsh, folder, tmp_path):
    (folder / "dot.png").write_bytes(PIXEL)
    overlapping = run_tools(*barrier(8))
    failing = run_tools(bash("echo broken; exit 3"), bash("touch never"), maxParallel=1)
    lenient = run_tools(bash("exit 3"), bash("echo '[exit code: 1]'"), exitCodeIsError=False)
    unfinished = run_tools(
        bash("sleep 1", timeoutMs=50),
        step(bash("touch never"), after=0),
        bash("echo '[exit code: 1]'"),
        stopOnError=False,
    )
    slow = run_tools(bash("sleep 60"), stepTimeoutMs=300)
    ordered = run_tools(
        Call("write", {"file_path": "a.txt", "content": "one"}),
        Call("edit", {"file_path": "./a.txt", "old_string": "one", "new_string": "two"}),
        bash("cat a.txt"),
        Call("read_image", {"file_path": "dot.png"}),
        Call("nope", {}),
        Call("run_parallel", {"tasks": [{"prompt": "hello"}]}),
    )
    approved = run_tools(
        bash("touch yes", "ask: yes"), bash("touch never", "ask: no"), stopOnError=False
    )
    long, empty, reread = run_tools(bash("seq 2000")), run_tools(), Call("read_output", {})

    def read_more(seen):
        handle = re.search(r"handle\W+([\w-]+)", results(seen)[long.id])[1]
        reread.arguments = {"handle": handle}
        return reread

    turns = (overlapping, failing, lenient, unfinished, slow, ordered, approved, empty, long)
    telemetry = tmp_path / "new/telemetry.jsonl"
    run = await dsh(*turns, read_more, telemetryPath=str(telemetry))

    first = run.requests[0].json
    offered = {each["function"]["name"] for each in first["tools"]}
    assert offered >= {"run_tools", "run_parallel", "read_output", "bash"}
    assert "in one run_tools call" in text_of(first["messages"][0]["content"])
    assert "await tools.run_tools(" in text_of(first["messages"][0]["content"])
    assert run.steps(overlapping, "summary") == ["met\n"] * 8
    assert json.loads(run.text(overlapping))["via"] == "execute"
    assert run.steps(failing) == ["failed", "skipped"]
    assert "broken" in run.steps(failing, "summary")[0]
    assert run.steps(lenient) == ["ok", "ok"]
    assert run.steps(unfinished) == ["failed", "skipped", "ok"]
    assert run.steps(slow) == ["timed_out"]
    assert run.steps(ordered) == ["ok"] * 4 + ["invalid"] * 2
    assert run.steps(ordered, "summary")[2] == "two"
    assert b"data:image/" in run.requests[-1].body
    assert run.steps(approved) == ["ok", "failed"]
    assert sorted(run.heard("asked")) == ["ask: no", "ask: yes"]
    assert ((folder / "yes").exists(), (folder / "never").exists()) == (True, False)
    assert re.match("Error: .*steps", run.text(empty))
    assert 600 < len(run.steps(long, "summary")[0]) <= 800
    assert run.text(reread).split() == [str(n + 1) for n in range(2000)]
    assert len(json.loads(telemetry.read_text().splitlines()[0])["calls"]) == 8
    assert "toolwave:" not in run.log


async def test_commands_overlap_in_a_program_unless_told_to_fall_back(dsh):
    def program(call):
        code = f"console.log(JSON.stringify(await tools.run_tools({json.dumps(call.arguments)})))"
        return Call("run_code", {"code": code, "description": "batch"})

    alone = bash("mkdir lock && sleep 0.2 && rmdir lock")
    overlapping = program(run_tools(*barrier(3)))
    in_turn = program(run_tools(alone, alone, alone, forceFallback=True))
    # dsh's sandbox hides /tmp, and with it dsh's own runtime if the checkout lies there.
    env = {"DSH_TOOLS_MODE": "ptc", "DSH_PERMISSION_MODE": "danger-full-access"}
    run = await dsh(overlapping, in_turn, env=env)
    for call, via in [(overlapping, "nested"), (in_turn, "execute")]:
        assert (run.steps(call), json.loads(run.text(call))["via"]) == (["ok"] * 3, via)


async def test_fail_fast_and_sub_agents(dsh, folder):
    work = dict(zip(("task a", "task b"), barrier(2), strict=True))

    def sub_agent(seen):
        said = {text_of(m["content"]) for m in seen.json["messages"] if m["role"] == "user"}
        for prompt, call in work.items():
            if any(text.startswith(prompt) for text in said):
                return f"{prompt}: {results(seen)[call.id]}" if results(seen) else call
        return None

    tasks = Call("run_parallel", {"tasks": [{"description": p, "prompt": p} for p in work]})
    never = [bash("touch never", "ask: yes") for _ in range(3)]
    read = Call("read", {"file_path": "before"})
    missing, failing = Call("read", {"file_path": "missing"}), bash("exit 3")
    nested = run_tools(bash("exit 1"), step(bash("touch nested")), maxParallel=1, stopOnError=False)
    run = await dsh(
        [bash("touch before"), failing, never[0], read],
        [missing, never[1]],
        [nested, never[2]],
        [tasks, bash("touch after")],
        aside=sub_agent,
    )
    assert "[exit code: 3]" in run.text(failing)
    for call, cause in zip([read, *never], [failing, failing, missing, nested], strict=True):
        assert re.match(f"Error: Not executed: .*{cause.id}", run.text(call))
    skipped = {"name": "FailFastSkippedError", "code": "SKIPPED_AFTER_FAILURE"}
    assert run.heard("error").count(skipped) == 4
    assert run.heard("asked") == []
    assert run.steps(tasks, "summary") == ["task a: met\n", "task b: met\n"]
    made = {path.name for path in folder.iterdir() if not path.name.startswith("barrier")}
    assert made == {"before", "nested", "after"}


async def test_a_ceiling_trips_and_compacts(dsh):
    calls = [bash(f"seq {n}00000 {n}02000") for n in range(1, 9)]
    limits = {"hardCeilingTokens": 24_000, "retainTokens": 3000, "action": "compact"}
    summaries = iter([" ", "notes so far"])
    run = await dsh(
        *calls,
        bash("true", "report"),
        aside=lambda seen: is_summary(seen) and next(summaries),
        providers={"mock": limits | {"maxColdPrefillMs": 10**9}},
    )
    assert re.search(r'route "mock" session "\S+": ceiling [\d,]+ tokens > 24,000 tokens', run.log)
    assert len(re.findall(r"compaction failed: .*; continuing", run.log)) == 1
    assert len(re.findall(r"compacted \d+ items \(~[\d,]+ tokens\)", run.log)) == 1
    assert "truncated" not in run.log
    last = run.requests[-1]
    assert b"notes so far" in last.body
    assert last.tokens < 20_000
    assert (calls[0].id in results(last), calls[-1].id in results(last)) == (False, True)
    (report,) = run.heard("report")
    for part in (
        "[ok]   ceiling",
        "[ok]   predicted",
        "cold prefill",
        "on a trip: compact",
        "warm",
    ):
        assert part in report["text"]


async def test_a_shared_server_warns_and_keeps_its_own_tools_out(dsh, start, folder, tmp_path):
    (tmp_path / "routes.toml").write_text("[routes.mock]\nmax_ttft_ms = 10\n")
    (folder / "secret").write_text("kept out")
    access = {"TOOLWAVE_TOKEN": "for-this-test"}
    server = start("serve", "--config", tmp_path / "routes.toml", "--workspace", folder, env=access)
    hidden = run_tools(Call("grep", {"pattern": "kept"}))
    run = await dsh(
        hidden,
        bash("true", "report"),
        hold=lambda seen: asyncio.sleep(0.05),
        off=("tool-fs-search",),
        env=access,
        address=server.address,
        providers={"mock": {}},
    )
    assert "dsh has no tool grep" in run.steps(hidden, "summary")[0]
    assert re.search(r"observed .* > 10 ms", run.log)
    assert "[TRIP] observed" in run.heard("report")[0]["text"]
    assert not any(map(is_summary, run.requests))


async def test_fail_fast_needs_no_server(dsh):
    never = bash("touch never")
    run = await dsh([bash("false"), never], program="/no/toolwave")
    assert re.search('without run_tools .*cannot run the program "/no/toolwave"', run.log)
    assert run.text(never).startswith("Error: Not executed:")


async def test_wrong_settings_are_named(dsh):
    run = await dsh(providers={"mock": {"action": "compact"}}, perStepChar=1)
    assert "perStepChar" in run.log
    assert "it has no check; set hardCeilingTokens" in run.log
