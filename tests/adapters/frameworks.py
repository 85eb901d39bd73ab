"""Runs one scripted turn in each real framework, with or without its adapter."""

import asyncio
import functools
import json

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from toolwave.adapters import langgraph, openai_agents
from toolwave.adapters.pydantic_ai import Ordered


def numbered(calls):
    return [(f"c{index}", name, arguments) for index, (name, arguments) in enumerate(calls)]


def raising(kind, function):
    """The tool, with its OSError as the kind of error that its framework shows the model."""

    @functools.wraps(function)
    def tool(*arguments, **named):
        try:
            return function(*arguments, **named)
        except OSError as error:
            raise kind(str(error)) from error

    return tool


class ChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def reply(calls):
    listed = [{"id": key, "name": name, "args": args} for key, name, args in numbered(calls)]
    return AIMessage("", tool_calls=listed)


def chat_model(calls):
    return ChatModel(messages=iter([reply(calls), AIMessage("done")]))


def around(node, retry_policy=None, **compiling):
    graph = StateGraph(MessagesState).add_node("tools", node, retry_policy=retry_policy)
    return graph.add_edge(START, "tools").compile(**compiling)


def tool_messages(state):
    found = {m.tool_call_id: m.content for m in state["messages"] if isinstance(m, ToolMessage)}
    return [found[key] for key in sorted(found, key=lambda key: int(key[1:]))]


def run_langgraph(agent, blocking, tools, calls, effects, cap=None, **options):
    tools = [
        StructuredTool.from_function(raising(ToolException, each), handle_tool_error=True)
        for each in tools
    ]
    target = create_agent(chat_model(calls), tools) if agent else ToolNode(tools)
    if effects is not None:
        target = langgraph.ordered(target, effects, **options)
    graph = target if agent else around(target)
    state, config = {"messages": ["go" if agent else reply(calls)]}, {"max_concurrency": cap}
    if blocking:
        return tool_messages(graph.invoke(state, config))
    return tool_messages(asyncio.run(graph.ainvoke(state, config)))


def function_model(*turns):
    async def model(messages, _):
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        if turn >= len(turns):
            return ModelResponse([TextPart("done")])
        return ModelResponse(
            [ToolCallPart(name, json.dumps(args), key) for key, name, args in numbered(turns[turn])]
        )

    return FunctionModel(model)


def tool_returns(result):
    parts = [part for message in result.all_messages() for part in message.parts]
    returns = [part for part in parts if isinstance(part, ToolReturnPart)]
    return [str(part.content) for part in sorted(returns, key=lambda p: int(p.tool_call_id[1:]))]


def run_pydantic_ai(tools, calls, effects, cap=None, **options):
    agent = pydantic_ai.Agent(
        function_model(calls),
        tools=[raising(ToolFailed, each) for each in tools],
        capabilities=[] if effects is None else [Ordered(effects, **options)],
        max_tool_concurrency=cap,
    )
    return tool_returns(asyncio.run(agent.run("go")))


def function_calls(calls):
    return [function_call(name, args, call_id=key) for key, name, args in numbered(calls)]


def scripted_model(calls):
    return ScriptedModel([function_calls(calls), [assistant_message("done")]])


def run_config(cap=None):
    execution = agents.ToolExecutionConfig(max_function_tool_concurrency=cap)
    return agents.RunConfig(tracing_disabled=True, tool_execution=execution)


def tool_outputs(result):
    items = [item for item in result.new_items if item.type == "tool_call_output_item"]
    return [str(i.output) for i in sorted(items, key=lambda i: int(i.raw_item["call_id"][1:]))]


def run_openai_agents(tools, calls, effects, cap=None, **options):
    tools = [agents.function_tool(each) for each in tools]
    agent = agents.Agent("agent", model=scripted_model(calls), tools=tools)
    if effects is not None:
        agent = openai_agents.ordered(agent, effects, **options)
    return tool_outputs(asyncio.run(agents.Runner.run(agent, "go", run_config=run_config(cap))))


FRAMEWORKS = {
    "ToolNode": functools.partial(run_langgraph, False, False),
    "ToolNode sync": functools.partial(run_langgraph, False, True),
    "create_agent": functools.partial(run_langgraph, True, False),
    "create_agent sync": functools.partial(run_langgraph, True, True),
    "pydantic-ai": run_pydantic_ai,
    "OpenAI Agents": run_openai_agents,
}
