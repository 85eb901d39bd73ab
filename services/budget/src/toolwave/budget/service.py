"""The Budget service, apart from any transport: protobuf messages in and out."""

from toolwave.budget import asking, report
from toolwave.budget.asking import Ask
from toolwave.budget.checks import surely_tripped
from toolwave.budget.compaction.compactor import Compactor
from toolwave.budget.ledger import Ledger
from toolwave.budget.meter import replayed
from toolwave.budget.reading import Reading
from toolwave.budget.records import Session
from toolwave.budget.routes import Routes
from toolwave.common.jsontext import brief
from toolwave.common.principals import DEFAULT_PRINCIPAL
from toolwave.common.settings import Settings
from toolwave.common.store import Scoped, open_store
from toolwave.common.tracing import start_tracing
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.model_http import is_aside

_REPORTED = 20


class _ReplyNeeded(Exception):
    """Holds the body of a request that only the caller can send."""


class BudgetService:
    """Made, used and closed on one event loop. Its methods raise ToolwaveError to refuse."""

    def __init__(self, settings: Settings) -> None:
        self.routes = Routes(settings)
        self._store, self._recorder = open_store(settings, "budget"), start_tracing("budget")
        self._compactors: dict[str, Compactor] = {}

    def of(self, principal: str = "") -> Compactor:
        """With its ledger, it holds all that is known for one principal."""
        principal = principal or DEFAULT_PRINCIPAL
        if principal not in self._compactors:
            store = Scoped(self._store, principal)
            self._compactors[principal] = Compactor(Ledger(store, self._recorder), store)
        return self._compactors[principal]

    async def check_budget(self, request: pb.CheckBudgetRequest) -> pb.CheckBudgetResponse:
        asked, compactor = request.request, self.of(request.request.principal)
        ledger = compactor.ledger
        if asked.body or asked.context_tokens:
            ask = await compactor.recall(asking.from_message(asked, self.routes))
            if is_aside(asked.path):
                return pb.CheckBudgetResponse(body=ask.body)
            standing = await ledger.check(ask)
            due = ask.route.limits.action == "compact" and surely_tripped(standing)
            return pb.CheckBudgetResponse(standing=standing, body=ask.body, compact=due)
        if not asked.session:
            raise _invalid("there is nothing to check; give a body, context_tokens or a session")
        session = await _session(ledger, asked.session)
        return pb.CheckBudgetResponse(standing=await ledger.standing(session))

    async def compact(self, request: pb.CompactRequest) -> pb.CompactResponse:
        """Each call starts over, and gets one reply further, so any replica can take the next."""
        replies, compactor = iter(request.summary_replies), self.of(request.request.principal)

        async def send(body: bytes) -> pb.RawReply:
            if (reply := next(replies, None)) is None:
                raise _ReplyNeeded(body)
            return reply

        if not request.request.body:
            raise _invalid("there is nothing to compact; give the request's path and body")
        ask = await compactor.recall(asking.from_message(request.request, self.routes))
        try:
            ask, note = await compactor.compact(ask, send)
        except _ReplyNeeded as needed:
            timeout_ms = ask.route.limits.summary_timeout_ms
            return pb.CompactResponse(summary_request=needed.args[0], summary_timeout_ms=timeout_ms)
        return pb.CompactResponse(body=ask.body, note=note)

    async def record_request(self, request: pb.RecordRequestRequest) -> pb.RecordRequestResponse:
        ask = asking.from_message(request.request, self.routes)
        compactor = self.of(request.request.principal)
        if not request.sent_original:
            ask = await compactor.recall(ask)
        elif request.reply.status == 200 and (refused := await compactor.recall(ask)).rewritten:
            await compactor.refused(refused)
        reading = _reading(request, ask)
        if fault := reading.fault():
            raise _invalid(f"the sample is wrong: {fault}; leave unset what is unknown")
        session, turn = await compactor.ledger.record(ask, reading, request.traceparent)
        return pb.RecordRequestResponse(session=session, turn=report.of_turn(turn))

    async def get_report(self, request: pb.GetReportRequest) -> pb.GetReportResponse:
        ledger = self.of(request.principal).ledger
        if request.session:
            sessions = [session := await _session(ledger, request.session)]
            models = [await ledger.models.get(session.route, session.steps[-1].model)]
        else:
            sessions = await ledger.sessions.latest(_REPORTED)
            models = await ledger.models.latest(_REPORTED)
        return pb.GetReportResponse(
            sessions=[await report.of_session(ledger, session) for session in sessions],
            models=[report.of_model(model) for model in models],
        )

    async def close(self) -> None:
        for compactor in self._compactors.values():
            await compactor.ledger.settled()
        await self._store.close()
        if self._recorder:
            await self._recorder.close()


async def _session(ledger: Ledger, name: str) -> Session:
    if (session := await ledger.sessions.named(name)) is None:
        problem = f"there is no session {brief(name)}; `toolwave budget report` lists them"
        raise ToolwaveError(Reason.SESSION_NOT_FOUND, problem)
    return session


def _reading(request: pb.RecordRequestRequest, ask: Ask) -> Reading:
    if request.HasField("measurement"):
        return Reading(**{field.name: value for field, value in request.measurement.ListFields()})
    if not request.HasField("reply") or ask.dialect is None:
        raise _invalid("there is nothing to record; give a measurement, or a path and a reply")
    return replayed(ask.dialect, request.reply).reading


def _invalid(problem: str) -> ToolwaveError:
    return ToolwaveError(Reason.INVALID_REQUEST, problem)
