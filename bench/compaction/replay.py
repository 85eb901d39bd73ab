"""Plays one session against one rival, and notes what its user would have seen."""

import asyncio
import itertools
import logging
from typing import NamedTuple

from bench.compaction.backend import Machine, Scripted, rendered
from bench.compaction.rivals import Rival, retain_tokens, tokens_of
from bench.compaction.workload import Session, facts_in

_LEAST_PAUSE_S = 0.01


class Played(NamedTuple):
    waits_s: list[float]
    compactions_s: list[float]
    """The waits of the requests that reached the backend shorter than the one before."""
    facts: dict[str, int]
    """How many of each kind the last request held."""
    held_up_s: float


class _Failures(logging.Handler):
    """The proxy goes on after any failure, which here would pass for a result."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if any(word in record.getMessage() for word in ("failed", "broke", "unmeasured")):
            self.lines.append(record.getMessage())


async def play(session: Session, rival: Rival, backend: Scripted, idle: bool) -> Played:
    agent, history = rival(backend, session.size), [session.system]
    waits_s, compactions_s = list[float](), list[float]()
    logging.getLogger("toolwave").addHandler(failures := _Failures())
    try:
        for turn in session.turns:
            await asyncio.sleep(max(turn.pause_s * idle, _LEAST_PAUSE_S))
            history.append(turn.given)
            backend.next_reply, backend.loses_cache = turn.reply, turn.loses_cache
            before, start_s = tokens_of(backend.prompt), backend.now_s()
            waits_s.append(await agent.ask(history) - start_s)
            if tokens_of(backend.prompt) < before:
                compactions_s.append(waits_s[-1])
            history.append(turn.reply)
    finally:
        await agent.close()
        await backend.close()
        logging.getLogger("toolwave").removeHandler(failures)
    assert not failures.lines, failures.lines
    held = facts_in("".join(map(rendered, backend.prompt)))
    counts = {kind: len(facts) for kind, facts in held.items()}
    return Played(waits_s, compactions_s, counts, backend.held_up_s)


def floor_s(session: Session, machine: Machine) -> float:
    """The total wait if compaction were free, and every context only what must stay."""
    least = session.size.system_tokens + retain_tokens(session.size)
    added = (tokens_of([turn.given, turn.reply]) for turn in session.turns)
    depths = itertools.accumulate(added, initial=session.size.system_tokens)
    total_ms = 0.0
    for turn, depth in zip(session.turns, depths, strict=False):
        new = tokens_of([turn.given])
        tokens = max(min(depth + new, least), new)
        cached = 0 if turn.loses_cache or not total_ms else tokens - new
        total_ms += machine.prefill.prefill_ms(cached, tokens - cached)
    return total_ms / 1000


def tail_s(session: Session, machine: Machine) -> float:
    """Reading the retained part again, which any compaction outside a pause must wait for."""
    size = session.size
    return machine.prefill.prefill_ms(size.system_tokens, retain_tokens(size)) / 1000
