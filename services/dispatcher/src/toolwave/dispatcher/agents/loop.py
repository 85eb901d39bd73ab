"""A plain agent loop: ask the model, run its calls, and go on until it calls none."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from toolwave.common.formats import TOOL_SCHEMAS
from toolwave.dispatcher.agents.model import Model
from toolwave.dispatcher.batch import Batch, Call, Origin
from toolwave.dispatcher.observers import Observers
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.runner import Runner
from toolwave.dispatcher.tool import BatchScope, Outcome, Run, ToolFailure
from toolwave.dispatcher.toolbox import Toolbox
from toolwave.v1 import dispatcher_pb2 as pb

_SYSTEM = (
    "Another agent has given you one task. Do it with your tools; nobody can answer questions. "
    "End with a message that holds all that it needs to know, since it sees nothing else."
)


class Agents:
    def __init__(
        self,
        model: Model,
        prepare: Callable[[pb.Batch, Toolbox, Origin], Batch],
        runner: Runner,
        observers: Observers,
    ) -> None:
        self._model, self._prepare, self._runner = model, prepare, runner
        self._observers = observers

    def run_for(self, batch: Batch, call: Call, toolbox: Toolbox) -> Run:
        async def run(_spool: Spool, _scope: BatchScope) -> Outcome:
            tools = toolbox.without("run_parallel", "is not for sub-agents; do the work yourself")
            return await self._work(batch, call, tools)

        return run

    async def close(self) -> None:
        await self._model.close()

    async def _work(self, batch: Batch, call: Call, toolbox: Toolbox) -> Outcome:
        settings = self._model.settings
        shape = TOOL_SCHEMAS[settings.agent_api]
        specs = [entry.spec for entry in toolbox.entries.values()]
        tools = [shape(spec.name, spec.description, spec.schema) for spec in specs]
        system = f"{_SYSTEM}\n\n{toolbox.policy}".strip()
        messages: list[Any] = [{"role": "user", "content": call.arguments["prompt"]}]
        for _ in range(settings.agent_max_turns):
            done = await self._turn(batch, call, toolbox, self._model.body(system, messages, tools))
            if done.refusal or done.turn is None:
                raise ToolFailure(f"the agent's model gave no usable reply: {done.refusal}")
            added = done.turn.answer(done.calls)
            messages += added
            if not done.calls:
                said = _text_of(added)
                if done.turn.cut_off:
                    raise ToolFailure(f"the agent's answer was cut off. It began: {said}")
                return Outcome(said)
        raise ToolFailure(
            f"the agent had not finished after {settings.agent_max_turns} turns, and may have had "
            "effects; give it a smaller task"
        )

    async def _turn(self, batch: Batch, call: Call, toolbox: Toolbox, body: bytes) -> Batch:
        runner, ended = self._runner, asyncio.Event()
        origin = msgspec.structs.replace(batch.origin, nested=True)
        turn = self._prepare(pb.Batch(stream=pb.Chunks(more=True)), toolbox, origin)
        turn.inner = True
        reply = self._model.stream(body, origin.principal, self._observers.traceparent(batch, call))
        try:
            async with contextlib.aclosing(reply):
                async for chunk in reply:
                    if turn.key < 0:
                        runner.open(turn, lambda _: ended.set(), (batch, call))
                    runner.feed(turn, pb.Chunks(sse=chunk, more=True))
                    runner.pump_soon()
                    if turn.feed is None:
                        break
            if turn.key < 0:
                raise ToolFailure("the agent's model sent an empty reply")
            runner.feed(turn, pb.Chunks())
            runner.pump_soon()
            await ended.wait()
        finally:
            if turn.key >= 0 and not ended.is_set():
                runner.cancel(turn)
                runner.pump_soon()
                await ended.wait()
        return turn


def _text_of(messages: list[Any]) -> str:
    content = messages[0].get("content") if messages else None
    if isinstance(content, list):
        return "".join(str(block.get("text", "")) for block in content)
    return str(content or "")
