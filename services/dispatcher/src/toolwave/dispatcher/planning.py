"""Puts the scheduler's plan for a batch into words."""

from toolwave import scheduler
from toolwave.dispatcher.batch import Batch, Call, scheduled
from toolwave.v1 import dispatcher_pb2 as pb


def plan(batch: Batch) -> pb.PlanBatchResponse:
    planned = scheduler.plan(batch.config(0), *scheduled(batch.calls))
    return pb.PlanBatchResponse(
        calls=[
            pb.PlannedCall(
                id=call.id,
                tool=call.tool,
                title=call.title,
                wave=wave,
                reason=_reason(batch, call, wave is not None, why, other, resource),
                waits_for=other,
                reads=call.effect.reads,
                writes=call.effect.writes,
            )
            for call, (wave, (why, other), resource) in zip(batch.calls, planned, strict=True)
        ]
    )


def _reason(
    batch: Batch, call: Call, runs: bool, why: str, other: int | None, resource: str | None
) -> str:
    if other is None:
        return {
            "nothing": "",
            "slot": f"waits for one of the {batch.options.max_parallel} slots",
            "cap": f"waits for another {call.tool} call to end, because of that tool's cap",
        }.get(why, f"invalid: {call.problem}")
    earlier = batch.calls[other]
    name = f"{batch.noun} {other}"
    if not runs:
        return f"skipped, since {name} would not succeed"
    if why == "after":
        return f"comes after {name}"
    for each, who in ((earlier, name), (call, f"this {batch.noun}")):
        if each.effect.opaque:
            return f"waits for {name}: {who} could touch anything"
    return f"waits for {name}: both use {resource}"
