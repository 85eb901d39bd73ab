import asyncio

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import ToolCallPart

from tests.adapters.frameworks import function_model, tool_returns
from toolwave.adapters.pydantic_ai import Ordered

EFFECTS = {name: {"writes": "file:{path}"} for name in ("write", "guarded", "special")}
SKIPPED = "Error: Not executed:"


def on(path, *names):
    return [(name, {"path": path}) for name in names]


@pytest.fixture
def log():
    return []


@pytest.fixture
def agent(log):
    async def write(path: str) -> str:
        log.append(f"write {path}")
        return "written"

    def made(special, *turns, capabilities=()):
        return Agent(
            function_model(*turns),
            tools=[write, special],
            output_type=[str, DeferredToolRequests],
            capabilities=[*capabilities, Ordered(EFFECTS)],
        )

    return made


@pytest.fixture(params=["always", "in the tool", "in its validator"])
def guarded(request, log):
    def ask(ctx: RunContext, path: str) -> None:
        if not ctx.tool_call_approved:
            raise ApprovalRequired

    async def guarded(ctx: RunContext, path: str) -> str:
        ask(ctx, path)
        log.append(f"guarded {ctx.tool_call_id}")
        return "done"

    validator = ask if request.param == "in its validator" else None
    return Tool(guarded, requires_approval=request.param == "always", args_validator=validator)


def test_deps_reach_the_tools_of_a_blocking_run(agent):
    def special(ctx: RunContext[str], path: str) -> str:
        return f"{ctx.deps} {ctx.tool_call_id}"

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    result = agent(special, on("a", "special", "special")).run_sync("go", deps="Ada")
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
    assert tool_returns(result) == ["Ada c0", "Ada c1"]


async def test_nothing_passes_a_call_that_awaits_approval(agent, guarded, log):
    made = agent(guarded, [*on("a", "write", "guarded", "write"), *on("b", "write")])
    paused = await made.run("go")
    assert [call.tool_call_id for call in paused.output.approvals] == ["c1"]
    assert sorted(log) == ["write a", "write b"]
    answers = DeferredToolResults(approvals={"c1": True})
    result = await made.run(message_history=paused.all_messages(), deferred_tool_results=answers)
    assert log[2:] == ["guarded c1"]
    assert "guarded c1 is waiting" in tool_returns(result)[2]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("first", [True, False])
async def test_approved_calls_keep_their_order(agent, log, inline, first):
    async def guarded(ctx: RunContext, path: str) -> str:
        await asyncio.sleep(0.02 if ctx.tool_call_id == "c0" else 0)
        log.append(ctx.tool_call_id)
        return "done"

    answers = DeferredToolResults(approvals={"c0": first, "c1": True})
    handlers = [HandleDeferredToolCalls(handler=lambda *_: answers)] if inline else []
    tool = Tool(guarded, requires_approval=True)
    made = agent(tool, on("a", "guarded", "guarded"), capabilities=handlers)
    result = await made.run("go")
    if not inline:
        result = await made.run(
            message_history=result.all_messages(), deferred_tool_results=answers
        )
    assert result.output == "done"
    assert log == (["c0", "c1"] if first else [])


async def test_a_retry_is_counted_and_a_skip_is_not(agent, log):
    async def special(ctx: RunContext, path: str) -> str:
        log.append(f"try {ctx.retry}")
        if ctx.retry < 3:
            raise ModelRetry("again")
        return "ok"

    result = await agent(Tool(special, max_retries=3), *[on("a", "special", "write")] * 4).run("go")
    assert result.output == "done"
    assert log == ["try 0", "try 1", "try 2", "try 3", "write a"]


async def test_sequential_and_unknown_tools_block_nothing(agent, log):
    async def special(path: str) -> str:
        log.append(f"special {path}")
        return "ok"

    calls = [*on("a", "write", "special", "write"), *on("b", "special", "unknown", "write")]
    result = await agent(Tool(special, sequential=True), calls).run("go")
    assert log == ["write a", "special a", "write a", "special b"]
    assert tool_returns(result)[-1].startswith(SKIPPED)


async def test_a_tools_time_limit_leaves_out_its_wait(agent):
    async def special(path: str) -> str:
        return "in time"

    async def slow() -> str:
        await asyncio.sleep(0.6)
        return "slow"

    made = agent(Tool(special, timeout=0.5), [("slow", {}), *on("a", "special")])
    made.tool_plain(slow)
    assert tool_returns(await made.run("go")) == ["slow", "in time"]


async def test_another_capability_may_answer_a_call(agent, log):
    class Cache(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            if call.tool_call_id == "c0":
                raise SkipToolExecution("cached")
            return await handler(args)

    async def special(path: str) -> str:
        raise AssertionError

    made = agent(special, on("a", "special", "write"), capabilities=[Cache()])
    assert tool_returns(await made.run("go")) == ["cached", "written"]


async def test_a_tool_may_call_another(agent, log):
    async def special(ctx: RunContext, path: str) -> str:
        return await ctx.tool_manager.handle_call(ToolCallPart("write", {"path": "inner"}))

    await agent(special, on("a", "special", "write")).run("go")
    assert log == ["write inner", "write a"]


async def test_an_error_ends_the_run_and_what_follows(agent, log):
    async def special(path: str) -> str:
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await agent(special, on("a", "special", "write")).run("go")
    assert log == []


async def test_runs_of_one_agent_do_not_wait_for_each_other(agent):
    both = asyncio.Barrier(2)

    async def special(path: str) -> str:
        await both.wait()
        return "met"

    made = agent(special, on("a", "special", "write"))
    for result in await asyncio.gather(made.run("one"), made.run("two")):
        assert tool_returns(result) == ["met", "written"]
