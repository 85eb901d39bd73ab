"""Runs the caller's tools and approvals when the dispatcher asks."""

import asyncio
import contextvars
import functools
import inspect
import json
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from toolwave.client import replies
from toolwave.client.calls import Context, ToolCall
from toolwave.client.open_batch import OpenBatch, Running
from toolwave.client.replies import Reply
from toolwave.client.tools import Hosted
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import LOST_TEXT
from toolwave.wire.tasks import spawn
lazy from toolwave.client.stream import Stream

log = logging.getLogger("toolwave")

_STOP_GRACE_S = 2.0
_MAX_THREADS = 10_000
"""The scheduler sets the real limit. A call that queued here would use up its time unrun."""


current: contextvars.ContextVar[Running | None] = contextvars.ContextVar("call", default=None)
"""The call whose tool is running. A batch that the tool starts is nested in it."""


class Host:
    def __init__(self, tools: Mapping[str, Hosted]) -> None:
        self.tools = tools
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "toolwave-tool")
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def invoke(self, stream: Stream, batch: OpenBatch, call: pb.Invocation) -> None:
        key, place = call.call_key, None
        if call.HasField("index"):
            place = call.index, call.step if call.HasField("step") else None
            if place in batch.known:  # An earlier attempt at the batch has started it.
                return _attach(stream, key, batch.known[place])
        running = stream.calls[key] = Running(batch, stream, key, place)
        if place:
            batch.known[place] = running
        tool = self.tools[call.tool]
        if tool.context_parameter:
            running.context = Context(batch.value, call.id, batch.start.batch.session)
        return self._spawn(running, self._run(running, tool, call.arguments_json))

    def ask(self, stream: Stream, batch: OpenBatch, call: pb.Invocation) -> None:
        running = stream.calls[call.call_key] = Running(batch, stream, call.call_key, None)
        question = ToolCall(call.id, call.tool, json.loads(call.arguments_json), call.read_only)
        running.dropped = asyncio.Event()
        self._spawn(running, self._approve(running, question))

    def interrupt(self, running: Running) -> None:
        if running.task is None or running.interrupted:
            return
        running.interrupted = True
        if running.dropped:
            running.dropped.set()
        if running.context:
            running.context.cancelled = True
        if not running.in_thread:  # A thread confirms that it stopped by ending.
            # Deferred: a task that is cancelled before its first step runs none of its code.
            self._loop.call_soon(self._cancel, running)

    async def stop(self, calls: Collection[Running]) -> None:
        """Interrupt them, and wait a while for them to end."""
        for running in calls:
            self.interrupt(running)
        if tasks := [running.task for running in calls if running.task]:
            _, stuck = await asyncio.wait(tasks, timeout=_STOP_GRACE_S)
            for task in stuck:
                task.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    @staticmethod
    def _cancel(running: Running) -> None:
        if running.task is not None:
            running.task.cancel()

    def _spawn(self, running: Running, work: Coroutine[Any, Any, None]) -> None:
        variables = running.batch.variables.copy()
        running.task = spawn(work, "call", variables)

    async def _run(self, running: Running, tool: Hosted, arguments_json: str) -> None:
        current.set(running)
        reply = None
        try:
            if running.interrupted:
                return
            arguments = tool.parse(arguments_json)
            if tool.context_parameter:
                arguments[tool.context_parameter] = running.context
            if tool.is_async:
                value = await tool.function(**arguments)
            else:
                running.in_thread = True
                value = await self._in_thread(functools.partial(tool.function, **arguments))
                running.in_thread = False
                if inspect.isawaitable(value):  # A plain wrapper around an async function.
                    value = await value
            reply = replies.returned(value)
        except (Exception, SystemExit) as error:
            reply = replies.raised(tool.declaration.name, error, running.interrupted)
        finally:
            _untrack(running)
            if reply is None:
                reply = Reply("", is_error=True, stopped=running.interrupted)
            if running.stream:
                running.stream.send_result(running.key, reply)
            if running.place:
                batch = running.batch
                fits = reply.size_bytes <= batch.room_bytes
                batch.room_bytes -= reply.size_bytes if fits else 0
                batch.known[running.place] = reply if fits else None

    async def _approve(self, running: Running, question: ToolCall) -> None:
        batch = running.batch
        try:
            if inspect.iscoroutinefunction(batch.approve):
                await self._ask(running, question)
                return
            # One at a time, since it probably reads a terminal.
            async with self._asking.setdefault(batch.start.batch.session, asyncio.Lock()):
                if not await self._ask(running, question) and running.dropped:
                    await running.dropped.wait()  # The denial may make the next question moot.
        finally:
            _untrack(running)

    async def _ask(self, running: Running, question: ToolCall) -> bool:
        """Anything but True denies, an exception included."""
        batch = running.batch
        approve: Any = batch.approve
        answer: object = False
        try:
            if running.interrupted:
                return False
            if inspect.iscoroutinefunction(approve):
                answer = approve(question)
            else:
                running.in_thread = True
                answer = await self._in_thread(functools.partial(approve, question))
                running.in_thread = False
            if inspect.isawaitable(answer):
                answer = await answer
        except Exception as error:
            log.exception("the approve callback raised, so the call is denied")
            answer = f"asking for approval failed with {type(error).__name__}"
        finally:
            reason = replies.returned(answer[:10_000]).text if isinstance(answer, str) else ""
            approval = pb.Approval(call_key=running.key, approved=answer is True, reason=reason)
            if running.stream and not running.interrupted:
                running.stream.outbox.message(approval.ByteSize()).approvals.append(approval)
        return answer is True

    def _in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        def guarded() -> Any:
            try:
                return function()
            except StopIteration as error:  # A future cannot carry it, and would never end.
                raise RuntimeError("StopIteration") from error

        return self._loop.run_in_executor(self._threads, contextvars.copy_context().run, guarded)


def _attach(stream: Stream, key: int, known: Reply | Running | None) -> None:
    if isinstance(known, Running):
        known.stream, known.key, stream.calls[key] = stream, key, known
    else:
        stream.send_result(key, known or Reply(LOST_TEXT, is_error=True))


def _untrack(running: Running) -> None:
    running.task = None
    if running.stream:
        del running.stream.calls[running.key]
