"""One turn in each agent framework, with only the part that runs its calls timed."""

import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from unittest import mock

from agents import Agent as OpenAIAgent
from agents import RunConfig, Runner, function_tool
from agents.run_internal import tool_planning
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from bench.timing import Own

Turn = Callable[[], Awaitable[Own]]


class Case(NamedTuple):
    functions: list[Callable[..., Any]]
    calls: list[tuple[str, dict[str, Any]]]

    def check(self, outputs: list[Any]) -> None:
        assert [output[:2] for output in outputs] == ["ok"] * len(self.calls)


def langgraph(case: Case) -> Turn:
    """Its ToolNode, which gets arguments that are parsed already."""
    node, took = ToolNode([langchain_tool(each) for each in case.functions]), []

    async def timed(state: MessagesState) -> None:
        start = time.perf_counter()
        result = await node.ainvoke(state)
        took.append(time.perf_counter() - start)
        case.check([message.content for message in result["messages"]])

    graph: Any = StateGraph(MessagesState).add_node(timed).add_edge(START, "timed").compile()
    calls = [{"id": f"c{n}", "name": c[0], "args": c[1]} for n, c in enumerate(case.calls)]
    reply = AIMessage("", tool_calls=calls)

    async def turn() -> Own:
        await graph.ainvoke({"messages": [reply]})
        return Own(took.pop())

    return turn


def pydantic_ai(case: Case) -> Turn:
    """The node that calls the tools."""
    calls = [ToolCallPart(c[0], json.dumps(c[1]), f"c{n}") for n, c in enumerate(case.calls)]

    async def model(messages: list[Any], _: object) -> ModelResponse:
        return ModelResponse(calls if len(messages) == 1 else [TextPart("done")])

    agent = Agent(FunctionModel(model), tools=case.functions)

    async def turn() -> Own:
        async with agent.iter("go") as run:
            node: Any = run.next_node
            while not Agent.is_call_tools_node(node):
                node = await run.next(node)
            start = time.perf_counter()
            node = await run.next(node)
            took = time.perf_counter() - start
            case.check([part.content for part in node.request.parts])
        return Own(took)

    return turn


def openai_agents(case: Case) -> Turn:
    """The function that runs a turn's calls, with tracing off."""
    calls = [function_call(*call, call_id=f"c{n}") for n, call in enumerate(case.calls)]
    tools: list[Any] = [function_tool(each, strict_mode=False) for each in case.functions]
    config = RunConfig(tracing_disabled=True)
    execute, took = tool_planning.execute_function_tool_calls, []

    async def timed(**arguments: Any) -> Any:
        start = time.perf_counter()
        results = await execute(**arguments)
        if arguments["tool_runs"]:
            took.append(time.perf_counter() - start)
            case.check([result.output for result in results[0]])
        return results

    async def turn() -> Own:
        model = ScriptedModel([calls, [assistant_message("done")]])
        with mock.patch.object(tool_planning, "execute_function_tool_calls", timed):
            await Runner.run(OpenAIAgent("a", model=model, tools=tools), "go", run_config=config)
        return Own(took.pop())

    return turn


PEERS = {"LangGraph": langgraph, "pydantic-ai": pydantic_ai, "OpenAI Agents": openai_agents}
