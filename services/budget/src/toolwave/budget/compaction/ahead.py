"""Compaction ahead of need, in the pause after a reply. Its caller cancels it to give way.

A summary only extends the cached prompt, so writing one early costs the next request nothing.
Warming the new prefix evicts the old one from a backend with one slot, and a request that comes
halfway must finish the job. So by default that is done only when the next request is certain to
need it.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from toolwave.budget import costs
from toolwave.budget.asking import Ask
from toolwave.budget.compaction.compactor import Case, Compactor
from toolwave.budget.compaction.rewriting import Malformed
from toolwave.budget.compaction.summarising import Failed, Send
from toolwave.budget.dialects.base import encode
from toolwave.budget.meter import Meter

NEAR = 0.8
"""The share of the limit from which any pause is put to use."""
_HALFWAY = 0.5
"""From here the user's pauses are, since none may be long enough for a summary later on."""
_WORTH_A_DRAFT = 0.1
"""How much more of the limit a summary must free than what is at hand, to be written early."""
_SETTLE_S = 1.0
"""Most pauses are a quick tool's, and too short to be worth a request."""
_AWAY_S = 30.0
_WARMING_TOKENS = 16
"""The least that every API accepts."""


class Pause(NamedTuple):
    """The means to act in a pause."""

    summarise: Send
    drafted: Callable[[], None]
    """Told when the summary is on file, since a request may be waiting for it."""
    warm: Send
    """Needs no more of the reply than its start."""
    sleep: Callable[[float], Awaitable[None]]


class _Pending(NamedTuple):
    """Stands in for a result that is still to come."""

    text: str = "(still running)"
    ok: bool = True
    images: tuple[()] = ()


async def use_pause(compactor: Compactor, ask: Ask, answer: Meter, pause: Pause) -> None:
    await pause.sleep(_SETTLE_S)
    if (turn := answer.turn()) is None or turn.cut_off:
        return
    # The backend has the reply cached too, and a request that left it out would lose that.
    reply = turn.answer([_Pending()] * len(turn.calls))
    case = await compactor.study(ask)
    if not (case and case.way and ask.dialect and _has_cache(case)):
        return
    items = ask.dialect.conversation({case.editor.key: reply}).items
    next_tokens = (
        case.step.tokens + sum(i.size for i in items if not i.results) * case.step.tokens_per_byte
    )
    calls, share = any(item.calls for item in items), next_tokens / case.aim.limit_tokens
    if share < (NEAR if calls else _HALFWAY) or not _is_limited(case):
        return
    needed = share >= NEAR and case.summarises
    if needed and compactor.resting(case):
        return
    try:
        # A request that is certain to trip is better served by warming what is at hand.
        if needed or (share <= 1 and _is_worth_a_draft(case)):
            with compactor.drafting(case):
                await compactor.write_draft(case, reply, pause.summarise)
            await compactor.file_draft(case)
            pause.drafted()
        if share <= 1:
            if share < NEAR or not case.session.limits.compact_early:
                return
            await pause.sleep(_wait_for_a_long_pause(case, calls))
        compacted = (await compactor.commit(case)).ask
    except (Failed, Malformed) as error:
        await compactor.failed(case, error, ahead=True, quietly=not needed and share <= 1)
        return
    assert compacted.conversation
    more = reply if calls else [*reply, case.editor.message("user", "…")]
    await pause.warm(
        encode(case.editor.extended(compacted.conversation.document, more, _WARMING_TOKENS))
    )


def _is_limited(case: Case) -> bool:
    """Whether a check gives the aim its size, and not merely the context's present one."""
    limits, waited_ms = case.session.limits, case.step.wait_ms or 0
    slow = bool(limits.max_ttft_ms and waited_ms > limits.max_ttft_ms)
    return slow or bool(
        limits.hard_ceiling_tokens or (limits.max_cold_prefill_ms and case.model.curve)
    )


def _is_worth_a_draft(case: Case) -> bool:
    """Stubs that would do now often fall short at the limit, where the user waits for a summary."""
    after = {way.kind: way.tokens_after for way in case.planner.ways(case.draft)}
    fresh = after.pop("summary", case.step.tokens)
    gain = min([case.step.tokens, *after.values()]) - fresh
    return gain >= _WORTH_A_DRAFT * case.aim.limit_tokens and not case.session.failed_tokens


def _has_cache(case: Case) -> bool:
    """Without one, a summary is a cold read that holds up whatever comes next."""
    recent = case.session.turns[-5:]
    return len(recent) < 5 or any(turn.cache != "cold" for turn in recent)


def _wait_for_a_long_pause(case: Case, calls: bool) -> float:
    """Not at all if this kind of pause has been long each time; else until the user seems away."""
    assert case.way
    reading = costs.cost_ms(case.way, case.step, case.aim, case.model) / 1000
    pauses = case.session.pauses_s.get("tools" if calls else "user", [])
    if case.model.curve and len(pauses) >= 2 and min(pauses) > 1.25 * reading + _SETTLE_S:
        return 0
    return max(_AWAY_S, 2 * reading)
