"""The server's end of one Connect stream."""

from collections.abc import Callable
from functools import partial

from toolwave.common import jsontext
from toolwave.common.principals import DEFAULT_PRINCIPAL
from toolwave.dispatcher import answers, closing, endings
from toolwave.dispatcher.batch import Batch, Call, Origin
from toolwave.dispatcher.job import Job
from toolwave.dispatcher.service import DispatcherService
from toolwave.dispatcher.toolbox import Entry, Toolbox, hosted_entries
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import UTF8_WIDEST
from toolwave.wire.outbox import Outbox

_DECLARED_COPIES = 3
"""A schema is kept parsed and compiled."""


class Connection:
    """A transport gives it each request, and sends what appears in its outbox."""

    def __init__(
        self,
        service: DispatcherService,
        on_filled: Callable[[], object],
        principal: str = DEFAULT_PRINCIPAL,
        *,
        may_break: bool = True,
    ) -> None:
        """A caller whose link may break hears of each call's end, to answer with if it does."""
        self._may_break = may_break
        self.outbox = Outbox(pb.ConnectResponse, on_filled)
        self._service, self._principal = service, principal
        self._runner = service.runner
        self.refusal: ToolwaveError | None = None
        """If set, every new batch gets it."""
        self._quota, self._declared_bytes = service.quotas[principal], 0
        self._hosted: list[Entry] = []
        self._toolbox: Toolbox | None = None
        self._jobs: dict[int, Job] = {}

    def receive(self, request: pb.ConnectRequest) -> None:
        """Raises ToolwaveError if the stream must end."""
        if request.HasField("register") != (self._toolbox is None):
            problem = "`register` belongs in the first message of a stream, and in no other"
            raise ToolwaveError(Reason.INVALID_REQUEST, problem)
        if self._toolbox is None:
            size_bytes = _DECLARED_COPIES * request.register.ByteSize()
            self._quota.take_bytes(size_bytes)
            self._declared_bytes = size_bytes
            self._hosted = hosted_entries(request.register.tools, self._service.settings)
            self._service.tool_listeners.add(self._list_tools)
            self._toolbox = self._list_tools()
        runner = self._runner
        for result in request.results:
            if (found := self._own(result.call_key)) and found[1].started and found[1].hosted:
                runner.finish(*found, endings.from_result(result), result.stopped)
        for approval in request.approvals:
            if (found := self._own(approval.call_key)) and found[1].asking:
                runner.answer_approval(*found, approval.approved, approval.reason)
        for start in request.starts:
            self._start(start, self._toolbox)
        for piece in request.chunks:
            if job := self._jobs.get(piece.batch_key):
                job.feed(piece.chunks)
        for key in request.cancels:
            if job := self._jobs.get(key):
                job.cancel()
        runner.pump()

    def go_away(self) -> None:
        self.outbox.message().go_away = True

    def close(self) -> None:
        self._service.tool_listeners.discard(self._list_tools)
        self._quota.size_bytes -= self._declared_bytes
        self._declared_bytes = 0
        jobs, self._jobs = self._jobs, {}
        for job in jobs.values():
            job.abandon()
        self._runner.pump()

    def invoke(self, batch: Batch, call: Call) -> None:
        self._send_call(batch, call, False)

    def ask(self, batch: Batch, call: Call) -> None:
        self._send_call(batch, call, True)

    def interrupt(self, batch: Batch, call: Call) -> None:
        self.outbox.message().interrupts.append(batch.key + call.index)

    def report(self, batch: Batch, call: Call) -> None:
        if not batch.inner and (batch.origin.watch or self._may_break):
            text = closing.preview(batch, call) if call.status else ""
            self.outbox.message(len(text) * UTF8_WIDEST).progress.add(
                batch_key=batch.origin.caller_key,
                index=call.index,
                started=call.started,
                status=call.status,
                at_ms=batch.since_start_ms(call.end_s or call.start_s),
                tool=call.tool[:128],
                title=call.title,
                text=text,
            )

    def _list_tools(self) -> Toolbox:
        self._toolbox = self._service.toolbox(self._hosted)
        listing = self._service.listing(self._toolbox)
        self.outbox.message(listing.ByteSize()).registered.CopyFrom(listing)
        return self._toolbox

    def _send_call(self, batch: Batch, call: Call, for_approval: bool) -> None:
        arguments_json = call.arguments_json or jsontext.dumps(call.arguments)
        message = self.outbox.message(len(arguments_json) * UTF8_WIDEST)
        item = (message.approval_requests if for_approval else message.invocations).add()
        item.call_key = batch.key + call.index
        item.batch_key = batch.origin.caller_key
        item.tool = call.tool
        item.arguments_json = arguments_json
        item.id = call.id
        if not batch.inner:
            item.index = call.index
        elif place := batch.place(call):
            item.index, item.step = place
        if for_approval:
            item.read_only = call.effect.read_only

    def _own(self, call_key: int) -> tuple[Batch, Call] | None:
        """A stream can speak only for the calls of its own batches."""
        found = self._runner.find(call_key)
        return found if found and found[0].origin.caller is self else None

    def _start(self, start: pb.StartBatch, toolbox: Toolbox) -> None:
        key, request = start.batch_key, start.batch
        if key in self._jobs:
            raise ToolwaveError(Reason.INVALID_REQUEST, f"batch_key {key} is in use; count upwards")
        parent = self._own(start.parent_call_key) if start.HasField("parent_call_key") else None
        origin = Origin(
            self._principal,
            request.session or (parent[0].origin.session if parent else ""),
            start.folder,
            self,
            key,
            start.needs_approval,
            start.watch,
            parent is not None,
            request.traceparent,
        )
        on_known = partial(self._send_fallback, start) if start.fallback else self._accept
        job = self._jobs[key] = Job(self._service, start, origin, partial(self._end, key), on_known)
        if self.refusal:
            self._end(key, self.refusal)
        else:
            job.begin(toolbox, parent)

    def _accept(self, batch: Batch) -> None:
        if batch.journal:
            self.outbox.message().fallbacks.add(batch_key=batch.origin.caller_key)

    def _send_fallback(self, start: pb.StartBatch, batch: Batch) -> None:
        fallback = answers.fallback_message(batch, start)
        self.outbox.message(fallback.ByteSize()).fallbacks.append(fallback)

    def _end(self, key: int, outcome: pb.RunBatchResponse | ToolwaveError) -> None:
        if self._jobs.pop(key, None) is None:
            return
        if isinstance(outcome, ToolwaveError):
            refusal = pb.Refusal(reason=outcome.reason, message=outcome.message)
            self.outbox.message().ends.add(batch_key=key, refusal=refusal)
        else:
            self.outbox.message(outcome.ByteSize()).ends.add(batch_key=key, response=outcome)
