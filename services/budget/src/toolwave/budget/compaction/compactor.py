"""Decides on a compaction, carries it out, and files it for the turns that follow."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from toolwave.budget import costs
from toolwave.budget.asking import Ask
from toolwave.budget.compaction.editors import Editor, editor_for
from toolwave.budget.compaction.planning import Planner
from toolwave.budget.compaction.rewriting import Malformed, rewritten
from toolwave.budget.compaction.summarising import Failed, Send, Summariser
from toolwave.budget.conversation import Json
from toolwave.budget.costs import Aim
from toolwave.budget.ledger import Ledger
from toolwave.budget.models import Model
from toolwave.budget.records import REWRITE_TTL_S, Rewrite, Session, Step, Way, pack, unpack
from toolwave.common.store import Record, Store
from toolwave.wire.standing import where

log = logging.getLogger("toolwave")

_RETRY_AFTER_S = (10, 600)
_RETRY_GROWTH = 1.1


class Outcome(NamedTuple):
    ask: Ask
    """What to send: compacted, or as it was."""
    note: str = ""
    """What happened, as it was logged."""


@dataclass
class Case:
    """A conversation, and all that bears on compacting it."""

    ask: Ask
    editor: Editor
    session: Session
    step: Step
    model: Model
    aim: Aim
    planner: Planner
    draft: Rewrite | None
    way: Way | None
    under_way: Rewrite | None
    """A stand-in for the draft that is being written in a pause."""

    @property
    def summarises(self) -> bool:
        return self.way is not None and self.way.kind == "summary"

    @property
    def needs_summary(self) -> bool:
        """Whether to wait for the one under way. A large result can leave that one short, and
        the request would then wait for two."""
        if not (self.summarises and self.under_way):
            return self.summarises
        way = costs.choose(self.planner.ways(self.under_way), self.step, self.aim, self.model)
        return way is not None and way.kind == "draft"


class Compactor:
    def __init__(self, ledger: Ledger, store: Store) -> None:
        self.ledger, self._store = ledger, store
        self._under_way: dict[str, Rewrite] = {}

    async def recall(self, ask: Ask) -> Ask:
        """The request with its conversation's latest rewrite, if it has one and that still fits."""
        if ask.route.limits.action != "compact":
            return ask
        if not ((rewrite := await self._deepest("rewrites", ask)) and rewrite.name):
            return ask
        try:
            return rewritten(ask, rewrite)
        except Malformed as error:
            return (
                await self._say(ask, "unfit", f"the earlier compaction was left out: {error}")
            ).ask

    async def compact(self, ask: Ask, send: Send) -> Outcome:
        """`ask` has been through `recall`. Nothing is stored until the result has been checked."""
        if (case := await self.study(ask)) is None:
            problem = "this request cannot be compacted, so its route only warns"
            return await self._say(ask, "cannot", f"{problem}: {_why_not(ask)}")
        if case.way is None:
            return await self._unreachable(case)
        refused = case.step.tokens < case.session.refused_tokens * _RETRY_GROWTH
        if refused or (case.summarises and _holds_back(case)) or await self._is_done(case):
            return Outcome(ask)
        try:
            if case.summarises:
                await self.write_draft(case, [], send)
            outcome = await self.commit(case)
        except (Failed, Malformed) as error:
            return await self.failed(case, error)
        await self.ledger.expect(outcome.ask)
        return outcome

    async def study(self, ask: Ask) -> Case | None:
        editor = editor_for(ask.dialect, ask.conversation.document) if ask.conversation else None
        if editor is None:
            return None
        session, step, model = await self.ledger.look(ask)
        aim = costs.aim_of(session.limits, step, model)
        planner = Planner(ask, step.tokens_per_byte, aim)
        draft = await self._deepest("drafts", ask)
        ways = planner.ways(draft)
        way = costs.choose(ways, step, aim, model)
        if session.failed_tokens:  # Whatever stubs can do beats another summary that may fail.
            way = costs.choose([w for w in ways if w.kind != "summary"], step, aim, model) or way
        under_way = next((d for mark, d in self._under_way.items() if mark in ask.marks), None)
        return Case(ask, editor, session, step, model, aim, planner, draft, way, under_way)

    @contextlib.contextmanager
    def drafting(self, case: Case) -> Iterator[None]:
        filler = "x" * round(case.aim.summary_tokens / case.step.tokens_per_byte)
        self._under_way[case.planner.basis] = case.planner.draft(filler)
        try:
            yield
        finally:
            self._under_way.pop(case.planner.basis, None)

    @staticmethod
    def resting(case: Case) -> bool:
        """After a failed summary, the next one ahead of need waits for something to change."""
        return _failed_within(case, _RETRY_AFTER_S[1])

    async def write_draft(self, case: Case, reply: list[Json], send: Send) -> None:
        planner, step = case.planner, case.step
        summariser = Summariser(
            case.ask, case.editor, send, step.tokens_per_byte, case.aim.summary_tokens
        )
        old = planner.items[: planner.cut]
        summary = await summariser.summary(reply, old, case.aim.limit_tokens)
        if len(summary.encode()) >= sum(item.size for item in old if item.role != "system"):
            raise Failed("the summary was longer than what it would replace")
        case.draft = planner.draft(summary)

    async def file_draft(self, case: Case) -> None:
        """The summary is paid for, so it is weighed again by what it still costs."""
        at_hand = [way for way in case.planner.ways(case.draft) if way.kind != "summary"]
        case.way = costs.choose(at_hand, case.step, case.aim, case.model) or case.way
        await self._store.put(
            [Record("drafts", case.planner.basis, pack(case.draft), REWRITE_TTL_S)]
        )

    async def commit(self, case: Case) -> Outcome:
        assert case.way
        planner, before = case.planner, case.ask
        summarised = case.way.kind != "stubs" and case.draft
        rewrite = planner.with_draft(summarised) if summarised else planner.with_stubs()
        after = rewritten(before, msgspec.structs.replace(rewrite, name=f"{time.time():.6f}"))
        assert after.rewritten
        if after.shape.size >= before.shape.size and after.shape.images >= before.shape.images:
            raise Failed("the summary was longer than what it would replace")
        await self._store.put(
            [Record("rewrites", planner.basis, pack(after.rewritten.rewrite), REWRITE_TTL_S)]
        )
        await self.ledger.amend(after, _forget_failure)
        tokens = (await self.ledger.look(after))[1].tokens
        kept = set(after.shape.items)
        changed = sum(digest not in kept for digest in before.shape.items)
        note = f"compacted {changed} items (~{case.step.tokens - tokens:,} tokens)"
        note += f" {'with a summary' if summarised else 'with stubs'}; ~{tokens:,} remain"
        log.warning("%s: %s", where(case.session.route, case.session.name), note)
        if tokens > case.aim.limit_tokens:
            await self._unreachable(case)
        return Outcome(after, note)

    async def failed(
        self, case: Case, error: Exception, *, ahead: bool = False, quietly: bool = False
    ) -> Outcome:
        def remember(session: Session) -> None:
            session.failed_s, session.failed_tokens = time.time(), case.step.tokens
            session.failures += not ahead

        await self.ledger.amend(case.ask, remember)
        note = f"compaction failed: {error}; continuing"
        level = logging.DEBUG if quietly else logging.WARNING
        log.log(level, "%s: %s", where(case.session.route, case.session.name), note)
        return Outcome(case.ask, note)

    async def refused(self, ask: Ask) -> None:
        """The backend took the original in place of this rewrite, which is now withdrawn."""
        assert ask.rewritten
        tombstone = Record("rewrites", ask.rewritten.rewrite.basis, pack(Rewrite()), REWRITE_TTL_S)
        await self._store.put([tombstone])
        original = dataclasses.replace(ask, rewritten=None)
        tokens = (await self.ledger.look(original))[1].tokens
        await self.ledger.amend(ask, lambda session: setattr(session, "refused_tokens", tokens))
        note = "the backend refused the compacted request, so the original was sent"
        await self._say(
            ask, "refused", f"{note}; if it checks thinking signatures, set drop_thinking"
        )

    async def _is_done(self, case: Case) -> bool:
        """It was compacted at this very point, and asking again must not add a summary to stubs."""
        if not case.ask.rewritten or case.step.tokens > case.aim.limit_tokens:
            return False
        return bool(await self._store.get("rewrites", [case.planner.basis]))

    async def _unreachable(self, case: Case) -> Outcome:
        if case.step.tokens < case.aim.limit_tokens:
            return Outcome(case.ask)
        fixed, tail = case.planner.fixed_tokens, case.planner.tail_tokens
        note = (
            f"compaction cannot get under {case.aim.limit_tokens:,} tokens: the system prompt, "
            f"tools and first request take ~{fixed:,}, and the latest messages ~{tail:,}; "
            "raise the limit, or lower retain_tokens"
        )
        return await self._say(case.ask, "unreachable", note)

    async def _say(self, ask: Ask, topic: str, note: str) -> Outcome:
        return Outcome(ask, note if await self.ledger.say_once(ask, topic, note) else "")

    async def _deepest(self, table: str, ask: Ask) -> Rewrite | None:
        marks = list(dict.fromkeys(reversed(ask.marks)))
        found = await self._store.get(table, marks) if marks else {}
        return next((unpack(found[mark], Rewrite) for mark in marks if mark in found), None)


def _forget_failure(session: Session) -> None:
    session.failed_tokens = session.failures = 0


def _holds_back(case: Case) -> bool:
    """A request tries again soon, and at once if the backend will not take it as it is."""
    session = case.session
    if not session.failures or (
        session.turns and session.turns[-1].reading.error in ("400", "413")
    ):
        return False
    first_s, most_s = _RETRY_AFTER_S
    return _failed_within(case, min(first_s * 4 ** min(session.failures - 1, 9), most_s))


def _failed_within(case: Case, seconds: float) -> bool:
    recent = time.time() - case.session.failed_s < seconds
    return recent and case.step.tokens < case.session.failed_tokens * _RETRY_GROWTH


def _why_not(ask: Ask) -> str:
    if ask.dialect and ask.dialect.provider == "ollama":
        return "use Ollama's /v1 API"
    return "its history is not in the request"
