"""Holds each call of a turn until the dispatcher releases it, and reports how the call ended.

A call waits only for earlier calls. So a framework that starts calls in the model's order cannot
deadlock, whatever its cap, as long as its adapter ends the calls that will never come.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec

from toolwave.adapters.releaser import OnInvocation, Releaser
from toolwave.client.open_batch import OpenBatch
from toolwave.client.stream import Stream, StreamLost
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

Outcome = Literal["ok", "failed", "paused"]
"""A paused call awaits an approval or an answer, which comes only after this turn has stopped."""

_NAMED_CAUSES = 3
_running: set[asyncio.Task[None]] = set()


class Refusal(msgspec.Struct):
    text: str
    """For the model."""
    paused: bool
    """The call could still run, once an earlier one has been resumed."""


class Call(msgspec.Struct, eq=False):
    id: str | None
    name: str
    alias: str
    arguments: dict[str, Any]
    read_only: bool
    outcome: Outcome | None = None
    """An adapter may set it before the turn opens; after that, `Turn.end` does."""
    verdict: Literal[True] | Refusal | Exception | None = None
    wake: Callable[[], object] | None = None
    key: int | None = None
    """That of the invocation which the dispatcher awaits a result for."""


class Turn:
    """Its methods are safe from any thread. All but waiting happens on the loop `home`."""

    def __init__(
        self,
        calls: list[Call],
        releaser: Callable[[], Awaitable[Releaser]],
        home: asyncio.AbstractEventLoop,
        remote: bool,
        *,
        free: bool,
    ) -> None:
        """`free` says that no two of `calls` conflict."""
        self.calls, self._releaser, self._home, self._remote = calls, releaser, home, remote
        self._batch: OpenBatch | None = None
        self._submission = self._submitted = 0
        self._next = 0
        """Every call before this one has an outcome."""
        self._causes: list[Call] = []
        self._probing = self._closed = self._few_slots = False
        self._results_sent = 0
        if free:
            for call in calls:
                call.verdict = True
        else:
            self._submission = 1
            self._at_home(self._submit, 1)

    def add(self, call: Call) -> None:
        self._submission += 1  # First, so that the batch so far no longer speaks for the turn.
        self.calls.append(call)
        self._at_home(self._submit, self._submission)

    async def wait(self, call: Call) -> Refusal | None:
        """Returns None if the call may run. The caller must then `end` it."""
        if call.verdict is None:
            loop = asyncio.get_running_loop()
            woken = loop.create_future()
            if loop is self._home:
                call.wake = lambda: _resolve(woken)
            else:
                call.wake = lambda: _soon(loop, _resolve, woken)
            if call.verdict is None:
                await woken
        return _verdict(call)

    def block(self, call: Call) -> Refusal | None:
        if call.verdict is None:
            woken = threading.Event()
            call.wake = woken.set
            if call.verdict is None:
                woken.wait()
        return _verdict(call)

    def end(self, call: Call, outcome: Outcome) -> None:
        """Only a call's first outcome counts."""
        if not self._submission:
            call.outcome = call.outcome or outcome
        else:
            self._at_home(self._end, call, outcome)

    def close(self) -> None:
        """The run is over, so no call that is still held may start."""
        if self._submission and not self._closed:
            _soon(self._home, self._close, Refusal("Error: Not executed: the run stopped.", False))

    def _at_home(self, function: Callable[..., None], *values: object) -> None:
        if asyncio._get_running_loop() is self._home:
            function(*values)
        else:
            _soon(self._home, function, *values)

    def _submit(self, submission: int) -> None:
        """A batch has no effects of its own, so a later one simply takes over from an earlier."""
        self._drop_batch()
        self._closed, self._submitted = False, submission
        task = spawn(self._run(submission), "turn")
        _running.add(task)
        task.add_done_callback(_running.discard)

    async def _run(self, submission: int) -> None:
        def invoked(stream: Stream, batch: OpenBatch, invocation: pb.Invocation) -> None:
            if self._closed or submission != self._submission:
                _send(stream, invocation.call_key, False)
            else:
                self._invoked(batch, self.calls[invocation.index], invocation.call_key)

        if submission != self._submission:
            return
        lost: Exception | None = None
        try:
            await self._send_batch(await self._releaser(), invoked)
        except Exception as error:
            lost = error
        if submission == self._submission and not self._closed:
            self._batch = None
            self._conclude(lost)

    async def _send_batch(self, releaser: Releaser, invoked: OnInvocation) -> None:
        blocks = [
            {"type": "tool_use", "id": f"c{index}", "name": call.alias, "input": call.arguments}
            for index, call in enumerate(self.calls)
        ]
        turn = {"role": "assistant", "content": blocks}
        try:
            await releaser.submit(turn, invoked)
        except ToolwaveError as error:
            if error.reason not in (Reason.INVALID_JSON, Reason.TOO_DEEP):
                raise
            for block in blocks:  # It is the framework's to judge them. This is the widest effect.
                block["input"] = {}
            await releaser.submit(turn, invoked)

    def _invoked(self, batch: OpenBatch, call: Call, key: int) -> None:
        self._batch, call.key = batch, key
        if call.verdict is None:
            _decide(call, True)
        if call.outcome:
            self._report(call)
            self._advance()
        elif self._remote and not self._few_slots:
            # Only a server elsewhere has fewer slots than a turn may have calls.
            self._few_slots = True
            self._home.call_soon(self._advance)

    def _end(self, call: Call, outcome: Outcome) -> None:
        if call.outcome is None:
            call.outcome = outcome
            self._report(call)
            self._advance()

    def _report(self, call: Call) -> None:
        """The dispatcher never hears of a pause, so it releases nothing that must follow one."""
        stream = self._batch and self._batch.stream
        if stream and call.key is not None and call.outcome != "paused":
            _send(stream, call.key, call.outcome == "ok")
            call.key = None
            self._results_sent += 1

    def _first_open(self) -> Call | None:
        while self._next < len(self.calls):
            call = self.calls[self._next]
            if call.outcome is None:
                return call
            harmless = call.outcome == "ok" or (call.outcome == "failed" and call.read_only)
            if not (harmless or isinstance(call.verdict, Refusal)):
                self._causes.append(call)
            self._next += 1
        return None

    def _advance(self) -> None:
        first = self._first_open()
        if first is None:
            if self._causes:
                self._close(True)
        elif first.verdict is None and (self._causes or self._few_slots):
            self._probe()

    def _probe(self) -> None:
        """The dispatcher names the calls that it skipped only at the batch's end, which a held
        call could prevent. An empty batch comes back after all that our results have released."""
        batch = self._batch
        if self._probing or batch is None or (stream := batch.stream) is None:
            return
        results_sent = self._results_sent

        def answered(answer: asyncio.Future[pb.RunBatchResponse]) -> None:
            self._probing = False
            broken = isinstance(answer.exception(), StreamLost)
            current = batch is self._batch and batch.stream is stream
            if current and not broken and results_sent == self._results_sent:
                while (call := self._first_open()) and call.verdict is None:
                    if self._submitted != self._submission:
                        return
                    self._pass_over(call)
            self._advance()

        self._probing = True
        start = pb.StartBatch(batch=pb.Batch(turn_json='{"role": "assistant", "content": ""}'))
        probe = OpenBatch(batch.host, start, batch.variables, None, None, None, 0)
        stream.send(probe).add_done_callback(answered)

    def _pass_over(self, call: Call) -> None:
        """Every earlier call has an outcome, and still the dispatcher has not released this one."""
        if not self._causes:  # Later calls, which the framework has yet to start, have the slots.
            _decide(call, True)
            return
        refusal = _refusal(self._causes)
        call.outcome = "paused" if refusal.paused else "failed"
        _decide(call, refusal)

    def _conclude(self, error: Exception | None) -> None:
        """The batch is over, so a call that is still held was skipped, or its server is lost."""
        causes: list[Call] = []
        for call in self.calls:
            if call.verdict is None and not (error or causes):
                error = ToolwaveError(Reason.UNAVAILABLE, "the dispatcher was lost; start it again")
            if call.verdict is None:
                _decide(call, error or _refusal(causes))
            elif call.outcome == "failed" and call.verdict is True and not call.read_only:
                causes.append(call)
        self._closed = True

    def _close(self, verdict: Literal[True] | Refusal) -> None:
        self._closed = True
        self._drop_batch()
        for call in self.calls:
            if call.verdict is None:
                _decide(call, verdict)

    def _drop_batch(self) -> None:
        batch, self._batch = self._batch, None
        for call in self.calls if batch else ():
            if batch and batch.stream and call.key is not None:
                _send(batch.stream, call.key, False)
            call.key = None


def _refusal(causes: list[Call]) -> Refusal:
    named = "; ".join(
        f"{call.name} {call.id} {'is waiting' if call.outcome == 'paused' else 'failed'}"
        for call in causes[-_NAMED_CAUSES:]
    )
    paused = any(call.outcome == "paused" for call in causes)
    remedy = (
        "Send it again once that has its result" if paused else "Repair that, then send it again"
    )
    text = f"this call must follow one that has not succeeded ({named}), so it never started"
    return Refusal(f"Error: Not executed: {text}. {remedy}.", paused)


def _decide(call: Call, verdict: Literal[True] | Refusal | Exception) -> None:
    call.verdict = verdict
    if call.wake:
        call.wake()


def _verdict(call: Call) -> Refusal | None:
    if isinstance(call.verdict, Exception):
        raise call.verdict
    return None if call.verdict is True else call.verdict


def _send(stream: Stream, key: int, ok: bool) -> None:
    stream.outbox.message().results.add(call_key=key, text="-", is_error=not ok)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _soon(
    loop: asyncio.AbstractEventLoop, function: Callable[..., object], *values: object
) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, and taken its waiters along.
        loop.call_soon_threadsafe(function, *values)
