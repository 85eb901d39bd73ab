"""What an adapter adds to its framework's own time for a turn of no-op calls. The target is 10%.

An agent is timed from its scripted model's reply to its next request, so all that the adapter does
in a turn counts. A bare `ToolNode` is timed alone, without the graph around it, and then for three
turns of the event loop, in which the dispatcher ends its batch. The dispatcher is in process.

Each call reads or writes a file of its own, and no batch is needed; or the last call writes the
first one's file, and the dispatcher releases each call. pydantic-ai copies its context for every
hook of any capability, so it is also timed with one that does nothing.

The rivals take turns. An overhead is the median ratio of neighbouring runs.
"""

import asyncio
import gc
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.prebuilt import ToolNode
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel

from bench.timing import header, ms, row
from tests.adapters import frameworks
from toolwave.adapters import langgraph, openai_agents
from toolwave.adapters.gate import Effects
from toolwave.adapters.pydantic_ai import Ordered

Calls = list[tuple[str, dict[str, int]]]
Turn = Callable[[], Awaitable[float]]
"""Runs one turn, and returns its seconds."""

SIZES = [(1, 200), (8, 100), (64, 30), (1000, 5)]
WRITES: Effects = {"noop": {"writes": "file:{n}"}}
READS: Effects = {"noop": {"reads": "file:{n}"}}


async def noop(n: int) -> str:
    """Do nothing."""
    return "ok"


def noop_sync(n: int) -> str:
    return "ok"


TOOL = StructuredTool.from_function(noop_sync, noop, "noop", "Do nothing.")


def tool_node(calls: Calls, effects: Effects | None, blocking: bool = False) -> Turn:
    node, took = ToolNode([TOOL]), []
    node = langgraph.ordered(node, effects) if effects else node

    def timed(state: Any) -> None:
        start = time.perf_counter()
        result = node.invoke(state)
        took.append(time.perf_counter() - start)
        assert frameworks.tool_messages(result) == ["ok"] * len(calls)

    async def timed_async(state: Any) -> None:
        start = time.perf_counter()
        result = await node.ainvoke(state)
        for _ in range(3):
            await asyncio.sleep(0)
        took.append(time.perf_counter() - start)
        assert frameworks.tool_messages(result) == ["ok"] * len(calls)

    graph = frameworks.around(timed if blocking else timed_async)
    state = {"messages": [frameworks.reply(calls)]}

    async def turn() -> float:
        if blocking:
            graph.invoke(state)
        else:
            await graph.ainvoke(state)
        return took.pop()

    return turn


def langchain_agent(calls: Calls, effects: Effects | None) -> Turn:
    reply, times = frameworks.reply(calls), []

    class Model(frameworks.ChatModel):
        async def _agenerate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
            times.append(time.perf_counter())
            message = reply if len(messages) == 1 else AIMessage("done")
            return ChatResult(generations=[ChatGeneration(message=message)])

    agent = create_agent(Model(messages=iter(())), [TOOL])
    agent = langgraph.ordered(agent, effects) if effects else agent

    async def turn() -> float:
        state = await agent.ainvoke({"messages": ["go"]})
        assert frameworks.tool_messages(state) == ["ok"] * len(calls)
        return times[-1] - times[-2]

    return turn


def pydantic_agent(calls: Calls, effects: Effects | None, *capabilities: Any) -> Turn:
    script, asked, replied = frameworks.function_model(calls).function, [], []

    async def model(*request: Any) -> Any:
        asked.append(time.perf_counter())
        reply = await script(*request)
        replied.append(time.perf_counter())
        return reply

    chosen = [Ordered(effects)] if effects else capabilities
    agent = pydantic_ai.Agent(FunctionModel(model), tools=[noop], capabilities=chosen)

    async def turn() -> float:
        assert frameworks.tool_returns(await agent.run("go")) == ["ok"] * len(calls)
        return asked[-1] - replied[-2]

    return turn


def openai_agent(calls: Calls, effects: Effects | None) -> Turn:
    asked, replied = [], []

    class Model(ScriptedModel):
        async def get_response(self, *request: Any, **more: Any) -> Any:
            asked.append(time.perf_counter())
            output = [assistant_message("done")] if len(asked) % 2 == 0 else reply
            replied.append(time.perf_counter())
            return agents.ModelResponse(output, agents.Usage(), None)

    reply = frameworks.function_calls(calls)
    agent = agents.Agent("agent", model=Model(), tools=[agents.function_tool(noop)])
    agent = openai_agents.ordered(agent, effects) if effects else agent

    async def turn() -> float:
        result = await agents.Runner.run(agent, "go", run_config=frameworks.run_config())
        assert frameworks.tool_outputs(result) == ["ok"] * len(calls)
        return asked[-1] - replied[-2]

    return turn


class Empty(AbstractCapability[Any]):
    pass


FRAMEWORKS: dict[str, Callable[[Calls, Effects | None], Turn]] = {
    "`ToolNode`": tool_node,
    "`ToolNode`, sync": partial(tool_node, blocking=True),
    "`create_agent`": langchain_agent,
    "pydantic-ai": pydantic_agent,
    "OpenAI Agents": openai_agent,
}


async def measure() -> None:
    header("framework", "calls", "alone", "reads", "writes", "one conflict", "an empty capability")
    for name, made in FRAMEWORKS.items():
        for count, rounds in SIZES:
            calls = [("noop", {"n": n}) for n in range(count)]
            turns = [made(calls, effects) for effects in (None, READS, WRITES)]
            turns.append(made([*calls[:-1], calls[0]], WRITES))
            if made is pydantic_agent:
                turns.append(pydantic_agent(calls, None, Empty()))
            samples: list[list[float]] = [[] for _ in turns]
            for start in range(rounds + 1):
                for offset in range(len(turns)):
                    index = (start + offset) % len(turns)
                    if count >= 64:  # Or a full collection lands on one rival's account.
                        gc.collect()
                    samples[index].append(await turns[index]())
            alone, *others = (times[1:] for times in samples)
            ratios = [
                statistics.median(map(float.__truediv__, times, alone, strict=True))
                for times in others
            ]
            added = [f"{ratio - 1:+.1%}" for ratio in ratios] + [""] * (4 - len(ratios))
            row([name, f"{count:,}", ms(statistics.median(alone) * 1000), *added])


def main() -> None:
    gc.freeze()
    asyncio.run(measure())
    gc.unfreeze()
