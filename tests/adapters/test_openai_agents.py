import asyncio
import sys

import pytest
from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    RunContextWrapper,
    Runner,
    RunState,
    ToolGuardrailFunctionOutput,
    function_tool,
    tool_input_guardrail,
)
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call

from tests.adapters.frameworks import run_config, scripted_model, tool_outputs
from toolwave.adapters.openai_agents import ordered

EFFECTS = {name: {"writes": "file:{path}"} for name in ("write", "special")}
SKIPPED = "Error: Not executed:"


def on(path, *names):
    return [(name, {"path": path}) for name in names]


@pytest.fixture
def log():
    return []


@pytest.fixture
def agent(log):
    @function_tool
    async def write(path: str) -> str:
        log.append(f"write {path}")
        return "written"

    def made(calls, *tools, **more):
        more = {"model": scripted_model(calls)} | more
        return ordered(Agent("agent", tools=[write, *tools], **more), EFFECTS)

    return made


@pytest.fixture
def special(log):
    async def special(ctx: RunContextWrapper, path: str) -> str:
        await asyncio.sleep(0.02 if ctx.tool_call_id == "c0" else 0)
        log.append(f"special {ctx.tool_call_id}")
        return f"for {ctx.context}"

    return lambda **options: function_tool(special, **options)


def run(agent, given="go", cap=None, **more):
    return Runner.run(agent, given, run_config=run_config(cap), **more)


async def later(*_):
    await asyncio.sleep(0.01)
    return True


def test_the_context_and_the_agents_hooks_work_in_a_blocking_run(agent, special, log):
    class Hooks(AgentHooks):
        async def on_llm_end(self, context, agent, response):
            log.append("reply")

        async def on_tool_start(self, context, agent, tool):
            log.append("start")

    made = agent(on("a", "special", "write"), special(), hooks=Hooks())
    result = Runner.run_sync(made, "go", context="Ada", run_config=run_config())
    assert tool_outputs(result) == ["for Ada", "written"]
    assert log == ["reply", "start", "special c0", "start", "write a", "reply"]


async def test_a_streamed_run_is_ordered(agent, special, log):
    made = agent(on("a", "special", "write"), special())
    async for _ in Runner.run_streamed(made, "go", run_config=run_config()).stream_events():
        pass
    assert log == ["special c0", "write a"]


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("needs_approval", [True, later])
async def test_nothing_passes_a_call_that_awaits_approval(agent, special, log, needs_approval, cap):
    calls = [*on("a", "write", "special", "write"), *on("b", "write")]
    made = agent(calls, special(needs_approval=needs_approval))
    paused = await run(made, cap=cap)
    assert sorted(log) == ["write a", "write b"]
    state = paused.to_state()
    (question,) = paused.interruptions
    state.approve(question)
    result = await run(made, state, cap)
    assert log[2:] == ["special c1"]
    assert "special c1 is waiting" in tool_outputs(result)[2]


@pytest.mark.parametrize("cap", [None, 2])
async def test_approved_calls_keep_their_order_in_another_process(agent, special, log, cap):
    tool = special(needs_approval=True)
    paused = await run(agent(on("a", "special", "special", "special"), tool))
    other = agent([], tool, model=ScriptedModel([[assistant_message("done")]]))
    state = await RunState.from_string(other, paused.to_state().to_string())
    for question in state.get_interruptions():
        state.approve(question)
    assert (await run(other, state, cap)).final_output == "done"
    assert log == ["special c0", "special c1", "special c2"]


async def test_a_slow_policy_that_asks_for_nothing_keeps_its_place(agent, special, log):
    async def no(*_):
        return not await later()

    await run(agent(on("a", "special", "write"), special(needs_approval=no)))
    assert log == ["special c0", "write a"]


async def test_a_sub_agents_approval_holds_what_follows(agent, special, log):
    inner = agent(on("a", "special"), special(needs_approval=True))
    made = agent([("inner", {"input": "go"}), *on("b", "write")], inner.as_tool("inner", "Ask."))
    paused = await run(made)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    assert (await run(made, state)).final_output == "done"
    assert log == ["special c0"]


async def test_a_guardrails_refusal_is_a_failure(agent, special, log):
    @tool_input_guardrail
    def refuse(data):
        return ToolGuardrailFunctionOutput.reject_content("not that")

    made = agent(on("a", "special", "write"), special(tool_input_guardrails=[refuse]))
    refused, skipped = tool_outputs(await run(made))
    assert (refused, skipped[: len(SKIPPED)], log) == ("not that", SKIPPED, [])


async def test_a_time_limit_leaves_out_the_wait_and_is_a_failure(agent, log):
    async def sleep(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "slept"

    limited = function_tool(sleep, name_override="limited", timeout=0.3)
    calls = [
        (name, {"seconds": s}) for name, s in [("sleep", 0.4), ("limited", 0), ("limited", 60)]
    ]
    outputs = tool_outputs(
        await run(agent([*calls, *on("a", "write")], function_tool(sleep), limited))
    )
    assert outputs[:2] == ["slept", "slept"]
    assert "timed out" in outputs[2]
    assert log == []


async def test_a_tools_own_error_handling_stays(agent, log):
    async def special(path: str) -> str:
        raise ConnectionError("dropped")

    worded = function_tool(special, failure_error_function=lambda _, error: f"sorry: {error}")
    assert (
        tool_outputs(await run(agent(on("a", "special", "write"), worded)))[0] == "sorry: dropped"
    )
    fatal = function_tool(special, failure_error_function=None)
    with pytest.raises(Exception, match="dropped"):
        await run(agent(on("a", "special", "write"), fatal))
    assert log == []


async def test_a_handmade_tool_and_a_handoff_share_a_turn(agent, log):
    async def invoke(context, arguments):
        await asyncio.sleep(0.02)
        log.append("handmade")
        return "made"

    handmade = FunctionTool("handmade", "", {"type": "object", "properties": {}}, invoke)
    other = Agent("other", model=ScriptedModel([[assistant_message("handed over")]]))
    calls = [("transfer_to_other", {}), ("handmade", {}), *on("a", "write")]
    assert (await run(agent(calls, handmade, handoffs=[other]))).final_output == "handed over"
    assert log == ["handmade", "write a"]


async def test_a_repeated_call_that_the_sdk_answers_blocks_nothing(agent, log):
    first, second = (function_call("write", {"path": "a"}, call_id=key) for key in ("c0", "c1"))
    model = ScriptedModel([[first], [first, second], [assistant_message("done")]])
    assert (await run(agent([], model=model))).final_output == "done"
    assert log == ["write a", "write a"]


async def test_an_mcp_servers_tools_run_alone(agent, tmp_path):
    (tmp_path / "server.py").write_text(
        "import asyncio\n"
        "from mcp.server.mcpserver import MCPServer\n"
        "server, notes = MCPServer('notes'), []\n"
        "@server.tool()\n"
        "async def note(text: str, delay_s: float) -> str:\n"
        "    await asyncio.sleep(delay_s)\n"
        "    notes.append(text)\n"
        "    return ' '.join(notes)\n"
        "server.run()\n"
    )
    command = {"command": sys.executable, "args": [str(tmp_path / "server.py")]}
    calls = [("note", {"text": "one", "delay_s": 0.1}), ("note", {"text": "two", "delay_s": 0})]
    async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
        assert "one two" in tool_outputs(await run(agent(calls, mcp_servers=[server])))[1]
