"""One request for a batch, from its arrival to its answer."""

import asyncio
import hashlib
from collections.abc import Callable

from toolwave.common import logs
from toolwave.common.principals import scoped
from toolwave.dispatcher import answers
from toolwave.dispatcher.batch import Batch, Call, Origin
from toolwave.dispatcher.once import replay
from toolwave.dispatcher.once.journal import Journal
from toolwave.dispatcher.once.registry import NOBODY, Held, Ticket
from toolwave.dispatcher.runner import as_refusal
from toolwave.dispatcher.toolbox import Toolbox
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn
lazy from toolwave.dispatcher.service import DispatcherService

_CANCEL_POLL_S = 0.1
_MAX_NAME_CHARS = {"request_id": 128, "session": 500, "traceparent": 500}

Deliver = Callable[[pb.RunBatchResponse | ToolwaveError], None]


class Job:
    """`deliver` is called once, perhaps from `begin`. The runner is pumped by whoever calls in."""

    def __init__(
        self,
        service: DispatcherService,
        start: pb.StartBatch,
        origin: Origin,
        deliver: Deliver,
        on_known: Callable[[Batch], None] | None = None,
    ) -> None:
        """`on_known` hears of the batch once it is accepted and all its calls are known."""
        self._service, self._runner, self._start = service, service.runner, start
        self._origin, self._deliver, self._on_known = origin, deliver, on_known
        self._quota = service.quotas[origin.principal]
        self._size_bytes: int | None = None
        self._batch: Batch | None = None
        """Set once it is with the runner."""
        self._cancelled = self._abandoned = False

    def begin(self, toolbox: Toolbox, parent: tuple[Batch, Call] | None = None) -> None:
        start, request, service = self._start, self._start.batch, self._service
        try:
            _check(start)
            size_bytes = start.ByteSize()
            self._quota.take_batch(size_bytes)
            self._size_bytes = size_bytes
            batch = service.prepare(request, toolbox, self._origin)
            self._take_bytes(batch.options.max_output_chars)
        except Exception as error:
            self._end(as_refusal(error))
            return
        if not request.request_id:
            self._open(batch, parent)
        elif not start.private_id or _server_may_write(batch, start.HasField("resume")):
            service.own(spawn(self._once(batch, parent), "request id"))
        else:
            if batch.feed:
                batch.journal = Journal(service.registry, self._ticket(), None, self._runner)
            elif start.HasField("resume"):
                batch.past = replay.past_of(batch, start.resume, None, record_lost=False)
            self._open(batch, parent)

    def feed(self, chunks: pb.Chunks) -> None:
        if (batch := self._batch) and batch.feed:
            try:
                self._take_bytes(chunks.ByteSize())
            except ToolwaveError as error:
                batch.refusal = error
                self.cancel()
            self._runner.feed(batch, chunks)
            if self._on_known and not (batch.feed or batch.refusal):
                self._on_known(batch)

    def cancel(self) -> None:
        self._cancelled = True
        if self._batch:
            self._runner.cancel(self._batch)

    def abandon(self) -> None:
        """Its caller is gone. Under a request id, the server's running calls are left to end."""
        self._abandoned = True
        if (batch := self._batch) is None:
            return
        if batch.journal is None:
            self._runner.abandon(batch)
        else:
            batch.journal.suspended = True
            self._service.own(spawn(self._suspend(batch, batch.journal), "suspend"))

    async def _suspend(self, batch: Batch, journal: Journal) -> None:
        # An agent needs the caller, for its tools and approvals.
        calls = [call for _, inner, call in batch.leaves() if inner.kind != "run_parallel"]
        while tasks := [call.task for call in calls if call.task and not call.status]:
            await asyncio.wait(tasks, timeout=_CANCEL_POLL_S)
            if await journal.is_cancelled():
                break
        if not batch.end_s:
            self._runner.abandon(batch)
            self._runner.pump()

    async def _once(self, batch: Batch, parent: tuple[Batch, Call] | None) -> None:
        start, service, ticket = self._start, self._service, self._ticket()
        logs.traceparent.set(self._origin.traceparent)
        try:
            found = await service.registry.acquire(
                ticket,
                _digest(start),
                start.HasField("resume"),
                lambda: self._cancelled,
                lambda: self._abandoned or service.closing,
            )
        except Exception as error:
            self._end(as_refusal(error))
            return
        if not isinstance(found, Held):
            if found is None and not self._cancelled:
                problem = "the server is shutting down; send the batch to another"
                self._end(ToolwaveError(Reason.UNAVAILABLE, problem))
            else:
                self._end(found or answers.fallback(batch, False, may_have_run=True))
            return
        resume = start.resume if start.HasField("resume") else None
        if resume or found.earlier:
            lost = resume and (resume.accepted or resume.store != service.store_name)
            unrecorded = found.earlier is None or found.earlier.server == NOBODY
            batch.past = replay.past_of(
                batch, resume, found.earlier, record_lost=bool(lost and unrecorded)
            )
            # They must not count as unstarted if this attempt dies too.
            found.record.started += [p for p, past in batch.past.items() if past == "lost"]
        batch.journal = Journal(service.registry, ticket, found.record, self._runner)
        self._open(batch, parent if parent and not parent[1].status else None)
        if self._cancelled or service.closing:
            self.cancel()
        elif self._abandoned:
            self.abandon()
        self._runner.pump()

    def _open(self, batch: Batch, parent: tuple[Batch, Call] | None) -> None:
        self._batch = batch
        self._runner.open(batch, self._ended, parent)
        if batch.feed:
            self.feed(self._start.batch.stream)
        elif self._on_known:
            self._on_known(batch)

    def _ended(self, batch: Batch) -> None:
        journal, self._batch = batch.journal, None
        outcome: pb.RunBatchResponse | ToolwaveError
        try:
            outcome = answers.response(batch, self._start.batch.answer_only and journal is None)
        except Exception as error:
            outcome = as_refusal(error)
        if journal:
            whole = None if journal.suspended or isinstance(outcome, Exception) else outcome
            journal.close(batch, whole)
        self._end(outcome)

    def _end(self, outcome: pb.RunBatchResponse | ToolwaveError) -> None:
        if self._size_bytes is not None:
            self._quota.give_batch(self._size_bytes)
        if self._start.batch.answer_only and not isinstance(outcome, Exception):
            outcome.ClearField("results")
        self._deliver(outcome)

    def _take_bytes(self, size_bytes: int) -> None:
        self._quota.take_bytes(size_bytes)
        self._size_bytes = (self._size_bytes or 0) + size_bytes

    def _ticket(self) -> Ticket:
        key = scoped(self._origin.principal, self._start.batch.request_id)
        return Ticket.new(key, self._start.private_id)


def _check(start: pb.StartBatch) -> None:
    request = start.batch
    for name, limit in _MAX_NAME_CHARS.items():
        if len(getattr(request, name)) > limit:
            problem = f"the {name} is over {limit} characters; shorten it"
            raise ToolwaveError(Reason.INVALID_REQUEST, problem)
    named = (request.request_id and not start.private_id) or start.HasField("resume")
    if named and request.stream.more:
        problem = "a turn in pieces cannot be told from another by its id; send it whole"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem)


def _server_may_write(batch: Batch, resumed: bool) -> bool:
    for call in batch.calls:
        if call.problem:
            if resumed:  # It may have been valid on the first server.
                return True
        elif not (call.hosted or call.effect.read_only) and (
            call.nested is None or _server_may_write(call.nested, resumed)
        ):
            return True
    return False


def _digest(start: pb.StartBatch) -> bytes:
    if start.private_id:
        return b""
    content = pb.Batch()
    content.CopyFrom(start.batch)
    content.answer_only, content.traceparent = False, ""
    return hashlib.sha256(content.SerializeToString(deterministic=True)).digest()[:16]
