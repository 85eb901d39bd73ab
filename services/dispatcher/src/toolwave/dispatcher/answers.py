"""Shares out a finished batch's allowance, and writes its answer."""

import contextlib
from typing import Any

from msgspec.structs import replace

from toolwave.common import jsontext
from toolwave.dispatcher import endings
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.output.clip import Excerpt, fair_share
from toolwave.dispatcher.tool import Outcome
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import LOST_TEXT, ToolwaveError

STATUS_NAMES = {value: name.removeprefix("STATUS_").lower() for name, value in pb.Status.items()}


def share_out(batch: Batch) -> tuple[int, list[Call]]:
    """Give their text to the calls that fit. Return the limit for the others, and those calls."""
    lengths = []
    for call in batch.calls:
        if isinstance(text := call.output, str):
            if not text or text.isspace():  # Providers refuse an empty result.
                said = "only white space" if text else "no output"
                text = call.output = f"({said})" if call.ok else f"Error: it failed with {said}."
            call.text = text
        lengths.append(len(call.output))
    if batch.allowance and (chars := batch.allowance.chars) is not None:
        # Steps leave room for the JSON around them, which their turn's allowance must hold too.
        batch.options = batch.options.within(chars * 3 // 4 if batch.inner else chars)
    options = batch.options
    if sum(lengths) <= options.per_call_chars:
        return options.per_call_chars, []
    limit = fair_share([min(n, options.per_call_chars) for n in lengths], options.max_output_chars)
    return limit, [
        call for call, length in zip(batch.calls, lengths, strict=True) if length > limit
    ]


def response(batch: Batch, answer_only: bool) -> pb.RunBatchResponse:
    if batch.refusal:
        raise batch.refusal
    answer = batch.turn.answer(batch.calls) if batch.turn else _run_tools_result(batch, True)
    reply = pb.RunBatchResponse(
        ok=batch.ok, answer_json=jsontext.dumps(answer), total_ms=batch.since_start_ms(batch.end_s)
    )
    if not answer_only:
        reply.results.extend(call_result(batch, call) for call in batch.calls)
    return reply


def call_result(batch: Batch, call: Call) -> pb.CallResult:
    return pb.CallResult(
        id=call.id,
        tool=call.tool,
        status=call.status,
        started=call.started,
        text=call.text,
        chars=len(call.output),
        output_handle=call.output.handle or "" if isinstance(call.output, Excerpt) else "",
        structured_json=call.structured_json,
        images=[pb.Image(media_type=kind, data=data) for kind, data in call.images],
        exit_code=call.exit_code,
        error_name=call.error[0],
        error_code=call.error[1],
        caused_by=call.caused_by,
        start_ms=batch.since_start_ms(call.start_s),
        duration_ms=call.duration_ms,
    )


def fallback(batch: Batch, answer_only: bool, *, may_have_run: bool = False) -> pb.RunBatchResponse:
    """The answer if nothing more is heard: the caller knows of its own calls, and of no others."""
    calls = []
    for call in batch.calls:
        if call.problem:
            calls.append(blank := Call(call.index, call.id, call.tool, {}, problem=call.problem))
            endings.judged(batch, blank, "invalid", "", None)
            blank.text = str(blank.output)
        else:
            like = _NEVER_STARTED if call.hosted and not may_have_run else _UNKNOWN
            calls.append(replace(like, index=call.index, id=call.id, tool=call.tool))
    return response(replace(batch, calls=calls), answer_only)


def fallback_message(batch: Batch, start: pb.StartBatch) -> pb.Fallback:
    options, count = batch.options, len(batch.calls)
    # Under an id that is not private, another process may run the caller's tools.
    shared = bool(start.batch.request_id) and not start.private_id
    return pb.Fallback(
        batch_key=batch.origin.caller_key,
        response=fallback(batch, start.batch.answer_only, may_have_run=shared),
        calls=count,
        max_chars=options.within(options.max_output_chars // (count or 1)).per_call_chars,
    )


def _blank(status: pb.Status.ValueType, error: tuple[str, str], text: str) -> Call:
    started = status == pb.STATUS_UNKNOWN
    return Call(0, "", "", {}, status=status, started=started, error=error, output=text, text=text)


_NEVER_STARTED = _blank(
    pb.STATUS_CANCELLED,
    ("CancelledError", "CANCELLED"),
    "Error: The dispatcher was lost; this call never started.",
)
_UNKNOWN = _blank(pb.STATUS_UNKNOWN, ("HostLostError", "HOST_LOST"), LOST_TEXT)


def as_outcome(steps: Batch) -> Outcome:
    """The result of a `run_tools` or `run_parallel` call in a turn."""
    images = [image for step in steps.calls for image in step.images]
    return Outcome(jsontext.dumps(_run_tools_result(steps, False)), steps.ok, images=images)


def _run_tools_result(batch: Batch, for_program: bool) -> dict[str, Any]:
    """A model gets images beside the result, and structured values only within its allowance."""
    steps = []
    for call in batch.calls:
        step: dict[str, Any] = {
            "index": call.index,
            "label": call.id or None,
            "tool": call.tool,
            "ok": call.ok,
            "skipped": call.status == pb.STATUS_SKIPPED,
            "status": STATUS_NAMES[call.status],
            "ms": call.duration_ms,
            "chars": len(call.output),
            "summary": call.text,
        }
        if for_program and call.structured_json:
            with contextlib.suppress(ToolwaveError):  # It stays in the summary, as text.
                step["structured"] = jsontext.loads(call.structured_json, "the result")
        if for_program and call.images:
            step["images"] = [{"mediaType": i.media_type, "data": i.base64} for i in call.images]
        steps.append(step)
    total_ms = batch.since_start_ms(batch.end_s)
    return {"ok": batch.ok, "totalMs": total_ms, "via": batch.via, "steps": steps}
