"""Notes each call that may change something in the store, before it starts."""

import asyncio
import time

from toolwave.dispatcher import answers
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.once.record import RequestRecord
from toolwave.dispatcher.once.registry import Registry, Ticket
from toolwave.dispatcher.tool import Outcome
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import ToolwaveError
from toolwave.wire.tasks import spawn
lazy from toolwave.dispatcher.runner import Runner

_PATIENCE_S = 10.0
_RETRY_S = 0.1


class Journal:
    def __init__(
        self, registry: Registry, ticket: Ticket, record: RequestRecord | None, runner: Runner
    ) -> None:
        """With no `record`, the store is not touched until a call needs it."""
        self.suspended = False
        """Its caller is gone, so nothing more starts."""
        self._registry, self._ticket, self._runner = registry, ticket, runner
        self._stored = record is not None
        self._record = record or RequestRecord(b"", registry.server)
        self._started_earlier = list(self._record.started)
        self._waiting: list[tuple[Batch, Call]] = []
        self._writer: asyncio.Task[None] | None = None

    def holds(self, batch: Batch, call: Call) -> bool:
        """If so, it launches the call itself."""
        if self.suspended:
            return True
        if call.nested or call.effect.read_only or (call.hosted and self._ticket.private):
            return False
        self._waiting.append((batch, call))
        self._writer = self._writer or spawn(self._write(), "journal")
        return True

    async def is_cancelled(self) -> bool:
        return await self._registry.is_cancelled(self._ticket)

    def close(self, batch: Batch, response: pb.RunBatchResponse | None) -> None:
        """With no response, the account is left for a later attempt."""
        if not (self._stored or self._writer):
            return
        record = RequestRecord(self._record.digest, done=response is not None)
        if response is not None:
            record.answer = response.SerializeToString()
        else:
            record.started = self._started_earlier
            for place, inner, call in batch.leaves():
                if not call.started:
                    continue
                ended = call.status in (pb.STATUS_OK, pb.STATUS_FAILED) and not self._ticket.private
                if not call.hosted or ended or (batch.past or {}).get(place) == "lost":
                    result = answers.call_result(inner, call)
                    record.results.append((place, result.SerializeToString()))
                elif not (self._ticket.private or call.effect.read_only):
                    record.started.append(place)
            kept = {place for place, _ in record.results}
            record.results += [each for each in self._record.results if each[0] not in kept]
        if self._writer:
            self._writer.add_done_callback(lambda _: self._registry.release(self._ticket, record))
        else:
            self._registry.release(self._ticket, record)

    async def _write(self) -> None:
        """All the calls that are ready share one write."""
        while self._waiting and not self.suspended:
            calls, self._waiting = self._waiting, []
            self._record.started += filter(None, (batch.place(call) for batch, call in calls))
            if not self._stored and await self._refused(calls[0][0]):
                break
            self._stored = True
            problem = await self._persist()
            for batch, call in calls:
                if self.suspended or call.interrupted:
                    continue
                if problem:
                    unrun = Outcome(
                        f"Error: it never started, since {problem}.", False, None, False
                    )
                    self._runner.finish(batch, call, unrun)
                else:
                    self._runner.launch(batch, call, time.monotonic())
            self._runner.pump_soon()
        self._writer = None

    async def _refused(self, batch: Batch) -> bool:
        """A streamed turn that has changed nothing yet can be sent again without its id."""
        top = batch.parent[0] if batch.inner and batch.parent else batch
        try:
            await self._registry.write(self._ticket, RequestRecord(b"", self._registry.server))
        except ToolwaveError as error:
            if not any(call.started and not call.effect.read_only for *_, call in top.leaves()):
                top.refusal = error
                self._runner.cancel(top)
                self._runner.pump_soon()
                return True
        return False

    async def _persist(self) -> str:
        deadline_s = time.monotonic() + _PATIENCE_S
        while True:
            try:
                taken = await self._registry.write(self._ticket, self._record)
                return "another server has taken over its batch" if taken else ""
            except ToolwaveError as error:
                if self.suspended or time.monotonic() > deadline_s:
                    return f"its start could not be recorded: {error}"
            await asyncio.sleep(_RETRY_S)
