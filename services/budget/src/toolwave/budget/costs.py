"""How far to compact, which way is cheaper, and what it would save."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from toolwave.budget.causes import COMPACTED
from toolwave.budget.models import Model
from toolwave.budget.records import Session, Step, Way
from toolwave.common.settings import Route
from toolwave.v1 import budget_pb2 as pb

INSTRUCTION_TOKENS = 150
RETAIN_TOKENS = 16_000
WELL_UNDER = 0.6
"""The share of the limit that compaction aims to get under, so that it is not soon due again."""


class Aim(NamedTuple):
    limit_tokens: int
    retain_tokens: int
    summary_tokens: int
    drop_thinking: bool


def aim_of(limits: Route, step: Step, model: Model) -> Aim:
    """All the route's checks as one size. With none that gives a size, it is the present one."""
    sizes = [limits.hard_ceiling_tokens]
    if limits.max_cold_prefill_ms and model.curve:
        sizes.append(max(model.curve.tokens_within(0, limits.max_cold_prefill_ms), 1))
    if limits.max_ttft_ms and (step.wait_ms or 0) > limits.max_ttft_ms:
        sizes.append(step.tokens)
    limit = min(filter(None, sizes), default=step.tokens)
    retain = (
        min(RETAIN_TOKENS, limit // 4) if limits.retain_tokens is None else limits.retain_tokens
    )
    summary = limits.summary_tokens or min(max(limit // 20, 100), 800)
    return Aim(limit, retain, summary, limits.drop_thinking)


def choose(ways: Sequence[Way], step: Step, aim: Aim, model: Model) -> Way | None:
    """The cheapest way that gets well under the limit, or else the one that gets furthest."""

    def worthwhile(way: Way) -> bool:
        share = 0.9 if way.tokens_after <= 0.9 * aim.limit_tokens else 0.7
        return way.tokens_after <= share * step.tokens

    useful = [way for way in ways if worthwhile(way)]
    furthest = min((way.tokens_after for way in useful), default=0)
    enough = max(WELL_UNDER * aim.limit_tokens, 1.1 * furthest)
    return min(
        (way for way in useful if way.tokens_after <= enough),
        key=lambda way: (cost_ms(way, step, aim, model), way.kind == "summary"),
        default=None,
    )


def cost_ms(way: Way, step: Step, aim: Aim, model: Model) -> float:
    """All that follows the first changed message is read again."""
    if (curve := model.curve) is None:
        return 0
    ms = curve.prefill_ms(way.tokens_unchanged, max(way.tokens_after - way.tokens_unchanged, 0))
    if way.kind == "summary":
        ms += curve.prefill_ms(step.tokens, INSTRUCTION_TOKENS)
        ms += aim.summary_tokens * model.ms_per_output_token
    return ms


def compaction_cost(session: Session, step: Step, model: Model) -> pb.CompactionCost | None:
    aim = aim_of(session.limits, step, model)
    ways = (
        step.ways
        if step.shape.size
        else [Way("summary", aim.summary_tokens + aim.retain_tokens, 0)]
    )
    if (curve := model.curve) is None or (way := choose(ways, step, aim, model)) is None:
        return None
    # A first turn is always cold, and says nothing of how often the cache is lost.
    turns = [t for t in session.turns[1:] if t.cache in ("warm", "cold") and t.cause != COMPACTED]
    cold_share = sum(turn.cache == "cold" for turn in turns) / max(len(turns), 1)
    added = [
        (turn.reading.input_tokens or 0) - (turn.reading.cached_tokens or 0)
        for turn in turns
        if turn.cache == "warm"
    ]
    new = round(statistics.fmean(added or [1000]))

    def turn_ms(context: int) -> float:
        warm_ms, cold_ms = curve.prefill_ms(context, new), curve.prefill_ms(0, context + new)
        return warm_ms + cold_share * (cold_ms - warm_ms)

    ms, saving_ms = cost_ms(way, step, aim, model), turn_ms(step.tokens) - turn_ms(way.tokens_after)
    payback = math.ceil(ms / saving_ms) if saving_ms * 10_000 > ms else None
    return pb.CompactionCost(
        ms=ms, tokens_after=way.tokens_after, payback_turns=payback, way=way.kind
    )
