"""A conversation against its route's limits."""

from toolwave.budget.costs import compaction_cost
from toolwave.budget.models import Model
from toolwave.budget.records import Session, Step
from toolwave.v1 import budget_pb2 as pb


def standing(session: Session, step: Step, model: Model) -> pb.Standing:
    limits, curve = session.limits, model.curve
    cold = curve.cold(step.tokens) if curve else None
    found = pb.Standing(
        session=session.name,
        route=session.route,
        model=model.name,
        context_tokens=step.tokens,
        counted=step.counted,
        cold_prefill=pb.Estimate(**cold._asdict()) if cold else None,
        compaction=compaction_cost(session, step, model),
    )
    for name, value, limit in [
        ("ceiling", step.tokens, limits.hard_ceiling_tokens),
        ("observed", step.wait_ms, limits.max_ttft_ms),
        ("predicted", cold.ms if cold else None, limits.max_cold_prefill_ms),
    ]:
        if limit:
            found.checks.add(name=name, value=value, limit=limit, tripped=(value or 0) > limit)
    if curve and cold and curve.caveat and limits.max_cold_prefill_ms:
        found.checks[-1].unsure = curve.samples < 3 or cold.low_ms <= limits.max_cold_prefill_ms
    if curve and limits.max_turn_prefill_ms:
        tokens = curve.tokens_within(step.tokens + step.output_tokens, limits.max_turn_prefill_ms)
        found.output_allowance_chars = int(tokens / step.tokens_per_byte)
    return found


def surely_tripped(found: pb.Standing) -> bool:
    return any(check.tripped and not check.unsure for check in found.checks)
