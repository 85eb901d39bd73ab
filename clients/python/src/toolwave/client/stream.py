"""The client's end of one Connect stream."""

import asyncio
import itertools
import logging
from collections.abc import Callable

from toolwave.client.hosting import Host
from toolwave.client.link import Link
from toolwave.client.open_batch import OpenBatch, Running
from toolwave.client.replies import Reply
from toolwave.client.results import Progress
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

CANCEL_PATIENCE_S = 10.0


class StreamLost(ToolwaveError):
    """The batch was sent, so some of its calls may have run."""


class Stream:
    def __init__(
        self, link: Link, host: Host, on_listing: Callable[[pb.ListToolsResponse], None]
    ) -> None:
        self.link, self.host, self._on_listing = link, host, on_listing
        self.failure: ToolwaveError | None = None
        """Why the stream ended."""
        self.retired = False
        """It takes no new batch, except one that is nested in a call of its own."""
        self.calls: dict[int, Running] = {}
        self._loop = asyncio.get_running_loop()
        self.registered: asyncio.Future[pb.ListToolsResponse] = self._loop.create_future()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._batches: dict[int, OpenBatch] = {}
        self._keys = itertools.count(1)
        self.outbox = link.connect(self._receive, self._end)
        register = pb.Register(tools=[tool.declaration for tool in host.tools.values()])
        self.outbox.message(register.ByteSize()).register.CopyFrom(register)

    def send(self, batch: OpenBatch) -> asyncio.Future[pb.RunBatchResponse]:
        start = batch.start
        start.batch_key = next(self._keys)
        self.outbox.message(start.ByteSize()).starts.append(start)
        self._batches[start.batch_key], batch.stream = batch, self
        answer = batch.answer = self._loop.create_future()
        return answer

    def send_result(self, call_key: int, reply: Reply) -> None:
        reply.write_to(self.outbox.message(reply.size_bytes).results.add()).call_key = call_key

    def cancel(self, batch: OpenBatch) -> None:
        key = batch.start.batch_key
        self.outbox.message().cancels.append(key)
        self._loop.call_later(CANCEL_PATIENCE_S, self._give_up, key)

    async def close(self) -> None:
        """Cancel the open batches, which still get their answers, and end the stream."""
        self.retired = True
        for batch in self._batches.values():
            self.cancel(batch)
        self._end_if_done()
        await asyncio.shield(self.closed)

    def _give_up(self, key: int) -> None:
        if key in self._batches:
            self._end(ToolwaveError(Reason.UNAVAILABLE, "the dispatcher did not answer a cancel"))

    def _receive(self, message: pb.ConnectResponse) -> None:
        if self.failure:
            return
        if message.HasField("registered"):
            self._on_listing(message.registered)
            if not self.registered.done():
                self.registered.set_result(message.registered)
        batches, host = self._batches, self.host
        for call in message.approval_requests:
            host.ask(self, batches[call.batch_key], call)
        for call in message.invocations:
            host.invoke(self, batches[call.batch_key], call)
        for key in message.interrupts:
            if running := self.calls.get(key):
                host.interrupt(running)
        for report in message.progress:
            _note(batches[report.batch_key], report)
        for fallback in message.fallbacks:
            batches[fallback.batch_key].fallback = fallback
        for end in message.ends:
            refusal = end.refusal
            outcome = ToolwaveError(refusal.reason, refusal.message) if refusal.reason else None
            _settle(batches.pop(end.batch_key), outcome or end.response)
        self.retired |= message.go_away
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self.retired and not self._batches:
            self._end(ToolwaveError(Reason.UNAVAILABLE, "the stream was closed"))

    def _end(self, why: ToolwaveError) -> None:
        if self.failure:
            return
        self.failure, self.retired = why, True
        if not self.registered.done():
            self.registered.set_exception(why)
        # A call with a place in an open batch goes on, for the next attempt to pick up.
        over = [r for r in self.calls.values() if r.place is None or r.batch.stream is not self]
        for running in self.calls.values():
            running.stream = None
        for batch in self._batches.values():
            _settle(batch, StreamLost(why.reason, why.message))
        self._batches, self.calls = {}, {}
        self._winding_up = spawn(self._wind_up(over), "closing")

    async def _wind_up(self, calls: list[Running]) -> None:
        try:
            await self.host.stop(calls)
            await self.link.close()
        finally:
            self.closed.set_result(None)


def _settle(batch: OpenBatch, outcome: pb.RunBatchResponse | ToolwaveError) -> None:
    batch.stream = None
    if batch.answer and not batch.answer.done():
        if isinstance(outcome, ToolwaveError):
            batch.answer.set_exception(outcome)
        else:
            batch.answer.set_result(outcome)


def _note(batch: OpenBatch, report: pb.Progress) -> None:
    if report.status:
        batch.reports[report.index] = report
    if batch.on_progress:
        try:
            batch.on_progress(Progress.of(report))
        except Exception:
            log.exception("the on_progress callback raised")
