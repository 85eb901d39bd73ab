import asyncio
import dataclasses
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command, RetryPolicy, interrupt

from tests.adapters.frameworks import around, chat_model, reply, tool_messages
from toolwave.adapters.langgraph import ordered

EFFECTS = {name: {"writes": "file:{path}"} for name in ("write", "confirm")}
EFFECTS["read"] = {"reads": "file:{path}"}
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda graph, *given, **more: graph.invoke(*given, **more)
    return lambda graph, *given, **more: asyncio.run(graph.ainvoke(*given, **more))


@pytest.fixture
def log():
    return []


@pytest.fixture
def tools(log):
    @tool
    def write(path: str) -> str:
        """Write."""
        log.append(f"write {path}")
        return "written"

    @tool
    def read(path: str) -> str:
        """Read."""
        return ", ".join(entry for entry in log if entry.endswith(path))

    @tool
    def confirm(path: str) -> str:
        """Write, if the user agrees."""
        log.append(f"{interrupt(path)} {path}")
        return "confirmed"

    return [write, read, confirm]


def on(path, *names):
    return [(name, {"path": path}) for name in names]


def asked(state):
    return [each.value for each in state.get("__interrupt__", ())]


def test_state_context_and_commands_reach_their_places(invoke):
    @dataclasses.dataclass
    class User:
        name: str

    @tool
    def who(runtime: ToolRuntime[User], state: Annotated[dict, InjectedState]) -> str:
        """Say who asks."""
        return f"{runtime.context.name} {len(state['messages'])}"

    @tool
    def note(key: Annotated[str, InjectedToolCallId]) -> Command:
        """Fail by a command."""
        return Command(update={"messages": [ToolMessage("no", tool_call_id=key, status="error")]})

    graph = around(ordered(ToolNode([who, note]), {}))
    state = {"messages": [reply([("who", {}), ("note", {}), ("who", {})])]}
    first, noted, last = tool_messages(invoke(graph, state, context=User("Ada")))
    assert (first, noted) == ("Ada 1", "no")
    assert last.startswith("Error: Not executed:")


def test_an_interrupt_holds_what_follows_and_a_resume_repeats_nothing(invoke, tools, log, request):
    graph = around(ordered(ToolNode(tools), EFFECTS), checkpointer=InMemorySaver())
    calls = [*on("a", "write", "confirm", "read", "confirm", "write"), *on("b", "write")]
    if request.node.callspec.id == "sync":
        # On an interrupt, LangGraph's thread pool drops the later calls that have no thread yet.
        calls.insert(1, calls.pop())
    assert asked(invoke(graph, {"messages": [reply(calls)]}, THREAD)) == ["a"]
    assert sorted(log) == ["write a", "write b"]
    assert asked(invoke(graph, Command(resume="first"), THREAD)) == ["a"]
    state = invoke(graph, Command(resume="second"), THREAD)
    assert log[2:] == ["first a", "second a", "write a"]
    assert tool_messages(state)[calls.index(on("a", "read")[0])] == "write a, first a"


def test_an_approval_in_the_users_wrapper_answers_its_own_call(tools, log):
    def ask(request, execute):
        log.append(interrupt(request.tool_call["id"]))
        return execute(request)

    graph = around(
        ordered(ToolNode(tools, wrap_tool_call=ask), EFFECTS), checkpointer=InMemorySaver()
    )
    assert asked(graph.invoke({"messages": [reply(on("a", "write", "write"))]}, THREAD)) == ["c0"]
    assert asked(graph.invoke(Command(resume="first"), THREAD)) == ["c1"]
    graph.invoke(Command(resume="second"), THREAD)
    assert log == ["first", "write a", "second", "write a"]


@pytest.mark.parametrize("cap", [None, 1])
def test_an_agent_resumes_in_another_process(invoke, tools, log, cap):
    calls = [*on("a", "write", "confirm", "read", "write"), *on("b", "write")]
    model, saver, config = chat_model(calls), InMemorySaver(), THREAD | {"max_concurrency": cap}

    def agent():
        return ordered(create_agent(model, tools, checkpointer=saver), EFFECTS)

    assert asked(invoke(agent(), {"messages": ["go"]}, config)) == ["a"]
    assert sorted(log) == ["write a", "write b"]
    state = invoke(agent(), Command(resume="yes"), config)
    assert log[2:] == ["yes a", "write a"]
    assert tool_messages(state)[2] == "write a, yes a"


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_reviewer_decides_for_what_follows_too(invoke, tools, log, mode, decision):
    @tool
    def deploy() -> str:
        """Deploy."""
        log.append("deploy")
        return "deployed"

    review = HumanInTheLoopMiddleware({"write": True}, interrupt_mode=mode)
    model = chat_model([*on("a", "write"), ("deploy", {})])
    agent = create_agent(model, [*tools, deploy], middleware=[review], checkpointer=InMemorySaver())
    assert len(asked(invoke(ordered(agent, EFFECTS), {"messages": ["go"]}, THREAD))) == 1
    assert log == []
    answer = {"type": decision} if mode == "per_call" else {"decisions": [{"type": decision}]}
    state = invoke(agent, Command(resume=answer), THREAD)
    assert log == (["write a", "deploy"] if decision == "approve" else [])
    assert state["messages"][-1].content == "done"


@pytest.fixture
def flaky(log):
    @tool
    def flaky() -> str:
        """Fail the first time."""
        log.append("try")
        if log.count("try") == 1:
            raise ConnectionError("dropped")
        return "ok"

    return flaky


def test_a_tools_retry_comes_before_what_follows(invoke, tools, flaky, log):
    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    model = chat_model([("flaky", {}), *on("a", "write")])
    agent = ordered(create_agent(model, [*tools, flaky], middleware=[retry]), EFFECTS)
    invoke(agent, {"messages": ["go"]})
    assert log == ["try", "try", "write a"]


def test_a_nodes_retry_runs_the_turn_again(invoke, tools, flaky, log):
    node = ordered(ToolNode([*tools, flaky]), EFFECTS)
    graph = around(node, RetryPolicy(initial_interval=0, jitter=False))
    invoke(graph, {"messages": [reply([("flaky", {}), *on("a", "write")])]})
    assert log == ["try", "try", "write a"]


def test_an_error_that_the_node_does_not_handle_ends_the_run(invoke, tools, flaky, log):
    graph = around(ordered(ToolNode([*tools, flaky], handle_tool_errors=ValueError), EFFECTS))
    with pytest.raises(ConnectionError):
        invoke(graph, {"messages": [reply([("flaky", {}), *on("a", "write")])]})
    assert log == ["try"]


async def test_a_cancelled_run_starts_nothing_more(tools, log):
    started = asyncio.Event()

    @tool
    async def hang() -> str:
        """Never end."""
        started.set()
        return await asyncio.Future()

    agent = ordered(create_agent(chat_model([("hang", {}), *on("a", "write")]), [*tools, hang]), {})
    run = asyncio.create_task(agent.ainvoke({"messages": ["go"]}))
    await started.wait()
    (turn,) = [task for task in asyncio.all_tasks() if task.get_name() == "toolwave turn"]
    run.cancel()
    await asyncio.wait([run, turn])
    assert log == []


def test_a_graph_with_no_tool_node_is_refused():
    with pytest.raises(TypeError, match="there is no ToolNode here"):
        ordered(around(lambda state: state), {})
