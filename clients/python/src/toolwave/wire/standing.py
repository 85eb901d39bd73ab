"""A conversation's standing in words, the same in the log and in the report."""

import json

from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.durations import duration


def check_amounts(check: pb.Check) -> tuple[str, str]:
    """Its value and its limit."""

    def amount(number: float) -> str:
        return f"{number:,.0f} tokens" if check.name == "ceiling" else duration(number)

    return amount(check.value) if check.HasField("value") else "unknown", amount(check.limit)


def cost_text(standing: pb.Standing) -> str:
    if not standing.HasField("cold_prefill"):
        return "the cost of compacting is unknown until there is a sample"
    if not standing.HasField("compaction"):
        return "compacting now would not shrink it"
    cost = standing.compaction
    turns = f"{cost.payback_turns:,} turn{'s' * (cost.payback_turns != 1)}"
    pays = f"pay back after {turns}" if cost.HasField("payback_turns") else "not pay back in time"
    size = f"~{cost.tokens_after:,} tokens"
    return f"compacting now to {size} by {cost.way} would take {duration(cost.ms)}, and {pays}"


def trip_line(found: pb.Standing) -> str | None:
    trips = [
        "{} {} > {}".format(check.name, *check_amounts(check))
        for check in found.checks
        if check.tripped
    ]
    if not trips:
        return None
    line = f"{where(found.route, found.session)}: {', '.join(trips)}; {cost_text(found)}"
    if any(check.tripped and check.unsure for check in found.checks):
        line += "; the prediction is unsure until you run `toolwave budget calibrate`"
    return line


def where(route: str, session: str) -> str:
    """Quoted, so that a caller's names cannot forge a log line."""
    return f"route {json.dumps(route)} session {json.dumps(session)}"
