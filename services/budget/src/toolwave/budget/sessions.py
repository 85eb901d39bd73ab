"""Finds the session that a request belongs to, and the request that it follows."""

import secrets
import time

from toolwave.budget.asking import Ask
from toolwave.budget.records import SESSION_TTL_S, Session, Step, pack, unpack
from toolwave.common.store import Record, Store

_NEAR = 16
"""The previous request's mark is nearly always among the last so many."""
_STEPS_KEPT = 4
_TURNS_KEPT = 20


class Sessions:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def named(self, name: str) -> Session | None:
        found = await self._store.get("sessions", [name])
        return unpack(found[name], Session) if found else None

    async def latest(self, count: int) -> list[Session]:
        return [unpack(value, Session) for value in await self._store.newest("sessions", count)]

    async def find(self, ask: Ask) -> tuple[Session, Step | None]:
        """Return the session, perhaps a new one, and the step that `ask` continues."""
        name = ask.session or await self._name_by_marks(ask.marks)
        session = await self.named(name) if name else None
        before = _continued(session, ask) if session else None
        # With none of a session's recent steps in it, a conversation has forked from it.
        if session is None or not (before or ask.session):
            name = ask.session or (secrets.token_hex(5) if ask.tip else "")
            session = Session(name, ask.route.name, ask.route.limits)
        session.route, session.limits = ask.route
        return session, before

    def records(self, session: Session, ask: Ask, *, heard: bool = True) -> list[Record]:
        """What to store. `heard` is whether a request or a reply has just come."""
        if not session.name:
            return []
        session.time_s = time.time() if heard or not session.time_s else session.time_s
        del session.steps[:-_STEPS_KEPT], session.turns[:-_TURNS_KEPT]
        records = [Record("sessions", session.name, pack(session), SESSION_TTL_S)]
        if ask.tip and not ask.session:
            records.append(Record("tips", ask.tip, pack(session.name), SESSION_TTL_S))
        return records

    async def _name_by_marks(self, marks: list[str]) -> str:
        deepest_first = [mark for mark in dict.fromkeys(reversed(marks)) if mark]
        for some in filter(None, (deepest_first[:_NEAR], deepest_first[_NEAR:])):
            if found := await self._store.get("tips", some):
                return unpack(next(found[mark] for mark in some if mark in found), str)
        return ""


def _continued(session: Session, ask: Ask) -> Step | None:
    if ask.conversation is None:
        return session.steps[-1] if session.steps else None
    depths = {mark: depth for depth, mark in enumerate(ask.marks)}
    within = [step for step in reversed(session.steps) if step.tip in depths]
    return max(within, key=lambda step: depths[step.tip], default=None)
