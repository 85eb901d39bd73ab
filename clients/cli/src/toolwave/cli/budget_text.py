"""The budget report as plain text."""

import json
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.durations import duration
from toolwave.wire.standing import check_amounts, cost_text

_TURNS_SHOWN = 10


def as_json(message: Message) -> str:
    """Protobuf's own JSON would give token counts as strings."""

    def plain(value: Any) -> Any:
        if not isinstance(value, Message):
            return value if isinstance(value, str | int | float) else [plain(v) for v in value]
        return {
            field.name: plain(getattr(value, field.name))
            if not field.has_presence or value.HasField(field.name)
            else None
            for field in value.DESCRIPTOR.fields
        }

    return json.dumps(plain(message), indent=2)


def model_of(report: pb.GetReportResponse) -> pb.ModelReport | None:
    """The latest session's model or, with no session, the latest model."""
    if not report.sessions:
        return report.models[0] if report.models else None
    standing = report.sessions[0].standing
    wanted = (standing.route, standing.model)
    return next((each for each in report.models if (each.route, each.model) == wanted), None)


def report_lines(report: pb.GetReportResponse) -> Iterator[str]:
    if not (report.sessions or report.models):
        yield "Nothing has been measured. Run your agent through `toolwave proxy --upstream URL`."
    if report.sessions:
        yield from _session_lines(report.sessions[0])
        yield ""
    if model := model_of(report):
        yield from model_lines(model)
    elif report.sessions:
        yield "There are no samples of this model yet; run `toolwave budget calibrate`."
    if others := report.sessions[1:]:
        yield "\nOther sessions"
        for each in others:
            standing = each.standing
            trip = "  [TRIP]" if any(check.tripped for check in standing.checks) else ""
            size = f"{standing.context_tokens:,} tokens"
            age = _age(each.age_s)
            yield f"  {standing.session:<12} {age:>11} {size:>16}  {standing.model}{trip}"


def model_lines(model: pb.ModelReport) -> Iterator[str]:
    count = len(model.samples)
    yield f"{model.model or 'The model'} on {model.route}, from {count} sample{'s' * (count != 1)}"
    depth = max((sample.cached_tokens + sample.new_tokens for sample in model.samples), default=0)
    points = [point for point in model.curve if depth and point.tokens <= max(16 * depth, 8192)]
    if points:
        yield f"  {'context':>9}  {'tokens/s':>8}  cold prefill"
    for point in points[-8:][::-1][::2][::-1]:
        rate = point.tokens * 1000 / point.cold_prefill.ms
        yield f"  {point.tokens:>9,}  {rate:>8,.0f}  {_estimate(point.cold_prefill)}"
    if model.caveat:
        yield f"  Unsure: {model.caveat}"


def _session_lines(session: pb.SessionReport) -> Iterator[str]:
    standing = session.standing
    yield f"Session {standing.session}, {_age(session.age_s)}; on a trip: {session.action}"
    yield f"  context       {'' if standing.counted else '~'}{standing.context_tokens:,} tokens"
    if standing.HasField("cold_prefill"):
        yield f"  cold prefill  {_estimate(standing.cold_prefill)}"
    if standing.HasField("output_allowance_chars"):
        yield f"  tool output   {standing.output_allowance_chars:,} characters a turn"
    yield f"  {cost_text(standing)}"
    yield "\nChecks" if standing.checks else "\nThe route has no check."
    for check in standing.checks:
        value, limit = check_amounts(check)
        state = "[TRIP]" if check.tripped else "[ok]"
        yield f"  {state:<6} {check.name:<10} {value}; limit {limit}"
    if session.turns:
        yield f"\nRecent turns\n  {'age':>11} {'context':>9} {'uncached':>9} {'wait':>9}  cache"
    for turn in session.turns[-_TURNS_SHOWN:]:
        took = turn.measurement
        context = f"{took.input_tokens:,}" if took.HasField("input_tokens") else "?"
        uncached = "?"
        if took.HasField("cached_tokens") and took.HasField("input_tokens"):
            uncached = f"{took.input_tokens - took.cached_tokens:,}"
        wait = duration(wait_ms) if (wait_ms := took.ttft_ms or took.prefill_ms) else "?"
        cache = ": ".join(filter(None, (turn.cache, turn.cause)))
        yield f"  {_age(turn.age_s):>11} {context:>9} {uncached:>9} {wait:>9}  {cache}"


def _estimate(estimate: pb.Estimate) -> str:
    return f"{duration(estimate.ms)} ({duration(estimate.low_ms)} to {duration(estimate.high_ms)})"


def _age(seconds: float) -> str:
    return f"{seconds:.0f} s ago" if seconds < 100 else f"{duration(seconds * 1000)} ago"
