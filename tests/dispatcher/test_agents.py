"""`run_parallel`, on a caller's sub-agents and on the dispatcher's own."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.dispatcher.turns import chat, statuses, steps, texts
from tests.processes import ROOT, toolwave
from tests.scripted_model import Call, ScriptedModel, results
from tests.test_tracing import printed
from toolwave.client import CancelToken, Dispatcher, ToolwaveError, tool


def tasks(*prompts):
    return [{"description": f"t{n}", "prompt": prompt} for n, prompt in enumerate(prompts)]


def prompt_of(seen):
    return next(m["content"] for m in seen.json["messages"] if m["role"] == "user")


async def test_a_callers_subagents_overlap_and_fail_alone(connect):
    together = asyncio.Barrier(7)

    @tool
    async def subagent(prompt: str) -> str:
        await together.wait()
        return await d.run_tools([{"tool": "nope"}]) and str(1 // int(prompt))

    d = await connect(subagent)
    assert "run_parallel" in d.policy
    asked = {"tasks": tasks(*"1101111", "x" * 8001)}
    answer = json.loads((await d.run_turn(chat(("run_parallel", asked))))[1]["content"])
    assert [s["status"] for s in answer["steps"]] == ["ok", "ok", "failed", *["ok"] * 4, "invalid"]
    assert "the limit is 8,000" in answer["steps"][7]["summary"]
    assert answer["steps"][0]["label"] == "t0"

    result = await d.run_batch(
        turn=chat(("run_parallel", {"tasks": tasks(*"1" * 9)}), ("glob", {"pattern": "*"}))
    )
    assert statuses(result) == ["invalid", "ok"]
    assert "9 tasks and the limit is 8" in texts(result)[0]
    with pytest.raises(ToolwaveError, match="must list some tasks"):
        await d.run_parallel([])


async def test_it_is_not_offered_without_an_agent(connect):
    d = await connect()
    assert "run_parallel" not in json.dumps(d.tool_schemas()) + d.policy
    assert "--agent-url" in texts(await d.run_batch(tasks=tasks("x")))[0]
    assert (await connect(policy=False)).policy == ""


def work(seen):
    name = prompt_of(seen)
    if name == "loop":
        return Call("glob", {"pattern": "*"})
    if done := list(results(seen).values()):
        return f"{name}: {done[-1]}"
    return [Call("write", {"file_path": name, "content": name}), Call("peek", {"name": name})]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_the_built_in_agents_use_the_callers_tools(connect, folder, api, monkeypatch):
    monkeypatch.setenv("TOOLWAVE_AGENT_KEY", "secret")
    asked = []

    @tool(reads="file:{name}")
    async def peek(name: str) -> str:
        return (folder / name).read_text().upper()

    async def approve(call):
        asked.append(call.tool)
        return True

    async with ScriptedModel(work) as model:
        agent = {"agent_url": model.url, "agent_model": "m", "agent_api": api, "agent_max_turns": 3}
        d = await connect(peek, **agent)
        result = await d.run_batch(tasks=tasks("a", "loop", "b"), approve=approve)
    assert statuses(result) == ["ok", "failed", "ok"]
    assert texts(result)[::2] == ["a: A", "b: B"]
    assert "after 3 turns" in texts(result)[1]
    assert sorted(set(asked)) == ["glob", "peek", "write"]
    assert "secret" in str(model.seen[0].headers)
    assert b"run_parallel" not in model.seen[0].body


async def test_requests_queue_by_the_backends_capacity(connect):
    class Counting(ScriptedModel):
        now = most = 0

        async def _handle(self, request):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.1)
            self.now -= 1
            return await super()._handle(request)

    async with Counting(lambda _: "done") as model:
        d = await connect(agent_url=model.url, agent_model="m", agent_max_requests=2)
        assert (await d.run_parallel(tasks(*"abcdef")))["ok"]
    assert model.most == 2


async def test_a_cancel_reaches_an_agents_tools(connect):
    token, stopped = CancelToken(), []

    @tool
    async def hang() -> None:
        token.cancel()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    async with ScriptedModel(lambda _: Call("hang", {})) as model:
        d = await connect(hang, agent_url=model.url, agent_model="m")
        result = await d.run_batch(turn=chat(("run_parallel", {"tasks": tasks("a")})), cancel=token)
    assert (statuses(result), stopped) == (["cancelled"], [True])


async def test_a_backend_that_is_down_is_named(connect):
    async with ScriptedModel(work) as model:
        pass
    d = await connect(agent_url=model.url, agent_model="m")
    assert "correct --agent-url" in texts(await d.run_batch(tasks=tasks("a")))[0]
    nested = await d.run_batch(steps=steps(("run_parallel", {"tasks": tasks("a")})))
    assert "cannot be a step" in texts(nested)[0]


async def test_agents_are_traced_and_measured(start, folder):
    def look(seen):
        return "done" if results(seen) else Call("glob", {"pattern": "*"})

    async with ScriptedModel(look) as model:
        agent = ("--agent-url", model.url, "--agent-model", "m")
        server = start(
            "serve", "--workspace", folder, *agent, env={"OTEL_TRACES_EXPORTER": "console"}
        )
        async with Dispatcher(server.address) as d:
            await d.run_turn(chat(("run_parallel", {"tasks": tasks("SECRET")})))
    assert server.stop() == 0
    spans = {span["context"]["span_id"]: span for span in printed(server.log)}

    def path(span):
        return (
            [*path(spans[span["parent_id"]]), span["name"]] if span["parent_id"] else [span["name"]]
        )

    paths = [path(span) for span in spans.values()]
    above = ["batch", "execute_tool run_parallel", "batch run_parallel", "invoke_agent subagent"]
    assert paths.count([*above, "chat m"]) == 2
    assert [*above, "batch", "execute_tool glob"] in paths
    assert "SECRET" not in server.log
    assert (
        len(json.loads(toolwave("budget", "report", "--json").stdout)["sessions"][0]["turns"]) == 2
    )


async def test_the_example_agent(folder, monkeypatch):
    def script(seen):
        calls = [
            Call("write", {"file_path": "a", "content": "1"}),
            Call("read", {"file_path": "a"}),
        ]
        return f"It holds {list(results(seen).values())[-1]}." if results(seen) else calls

    async with ScriptedModel(script) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "k")
        command = [sys.executable, ROOT / "examples/agent.py", "m", "go"]
        options = {"input": "y\n", "capture_output": True, "text": True, "cwd": folder}
        done = await asyncio.to_thread(subprocess.run, command, **options)
    assert done.stdout.endswith("It holds 1.\n"), done
    assert done.stderr == ""
