"""Keeps each session's account: checks a request before it goes, and learns from its reply."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from toolwave.budget import checks, costs, spans, steps
from toolwave.budget.asking import Ask
from toolwave.budget.compaction.planning import Planner
from toolwave.budget.meter import UNREADABLE
from toolwave.budget.models import Model, Models
from toolwave.budget.reading import Reading
from toolwave.budget.records import Session, Step, Turn
from toolwave.budget.sessions import Sessions
from toolwave.common.store import Store
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.standing import trip_line, where
lazy from toolwave.common.recorder import Recorder

log = logging.getLogger("toolwave")


_MAX_WAITING = 256


class Ledger:
    """All its state is in the store, so any process that shares the store can carry on."""

    def __init__(self, store: Store, recorder: Recorder | None) -> None:
        self.sessions = Sessions(store)
        self.models = Models(store)
        self._store = store
        self._recorder = recorder
        # Fair, so that a turn's record is in before the next turn's check.
        self._lock = asyncio.Lock()
        self._waiting = 0
        self._shedding = False

    @property
    def overloaded(self) -> bool:
        """Requests come faster than they can be stored, so some must go unmeasured."""
        full = self._waiting > _MAX_WAITING
        if full and not self._shedding:
            log.warning("the store cannot keep up, so some requests are passed on unmeasured")
        self._shedding |= full
        return full

    @contextlib.asynccontextmanager
    async def _updating(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            async with self._lock:
                yield
        finally:
            self._waiting -= 1

    async def check(self, ask: Ask) -> pb.Standing:
        async with self._updating():
            session, before = await self.sessions.find(ask)
            step, model = await self._new_step(ask, session, before)
            if before and ask.original and ask.original.items:
                kind = "tools" if ask.original.items[-1].results else "user"
                session.pauses_s[kind] = [*session.pauses_s.get(kind, ()), step.idle_s][-3:]
            await self._store.put(self.sessions.records(session, ask))
        found = checks.standing(session, step, model)
        if line := trip_line(found):
            log.warning("%s", line)
        return found

    async def record(self, ask: Ask, reading: Reading, traceparent: str) -> tuple[str, Turn]:
        """Call it as the reply ends. Return the session's name, and what the turn was."""
        end_s = time.monotonic()
        async with self._updating():
            session, step = await self._checked_step(ask)
            turn, sample = steps.judge(step, reading)
            session.turns.append(turn)
            if turn.cache == "truncated":
                _say_once(session, "truncated", turn.cause)
            elif reading.error == UNREADABLE:
                advice = "it was passed on unmeasured; check the backend's URL"
                _say_once(session, UNREADABLE, f"the reply is not in the API's format, so {advice}")
            records = self.sessions.records(session, ask)
            if sample:
                records += self.models.observe(session.route, ask.model, reading.model, sample)
            if self._recorder:
                labels = {
                    "gen_ai.provider.name": ask.dialect.provider if ask.dialect else "",
                    "gen_ai.request.model": ask.model,
                    "toolwave.route": session.route,
                }
                facts = (labels, session.name, turn, end_s, traceparent)
                self._recorder.later(partial(spans.record_chat, self._recorder, *facts))
            await self._store.put(records)
        return session.name, turn

    async def standing(self, session: Session) -> pb.Standing:
        step = session.steps[-1]
        return checks.standing(session, step, await self.models.get(session.route, step.model))

    async def settled(self) -> None:
        async with self._updating():
            return

    async def look(self, ask: Ask) -> tuple[Session, Step, Model]:
        """Where a request stands, whether or not it has been checked. Nothing is stored."""
        session, before = await self.sessions.find(ask)
        if before and _is_of(before, ask):
            return session, before, await self.models.get(ask.route.name, ask.model)
        return session, *await self._new_step(ask, session, before)

    async def amend[T](self, ask: Ask, change: Callable[[Session], T]) -> T:
        async with self._updating():
            session, before = await self.sessions.find(ask)
            if not session.steps:
                await self._new_step(ask, session, before)
            result = change(session)
            await self._store.put(self.sessions.records(session, ask, heard=False))
        return result

    async def expect(self, ask: Ask) -> None:
        """A request that was checked is about to go in another form."""
        async with self._updating():
            session, _ = await self._checked_step(ask)
            await self._store.put(self.sessions.records(session, ask))

    async def say_once(self, ask: Ask, topic: str, text: str) -> bool:
        return await self.amend(ask, lambda session: _say_once(session, topic, text))

    async def _checked_step(self, ask: Ask) -> tuple[Session, Step]:
        session, before = await self.sessions.find(ask)
        if before and before.pending and _is_of(before, ask):
            return session, before
        return session, (await self._new_step(ask, session, before))[0]

    async def _new_step(
        self, ask: Ask, session: Session, before: Step | None
    ) -> tuple[Step, Model]:
        model = await self.models.get(ask.route.name, ask.model)
        session.steps.append(step := steps.size_up(ask, session, before, model.tokens_per_byte))
        if ask.conversation:
            aim = costs.aim_of(session.limits, step, model)
            step.ways = Planner(ask, step.tokens_per_byte, aim).ways()
        return step, model


def _is_of(step: Step, ask: Ask) -> bool:
    return (step.tip, step.shape) == (ask.tip, ask.shape)


def _say_once(session: Session, topic: str, text: str) -> bool:
    if new := topic not in session.said:
        session.said.add(topic)
        log.warning("%s: %s", where(session.route, session.name), text)
    return new
