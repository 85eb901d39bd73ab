"""Records how a call ended, and words that for the model."""

from toolwave.dispatcher import references
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.output.spool import Spool, clean
from toolwave.dispatcher.tool import Image, Outcome
from toolwave.v1 import dispatcher_pb2 as pb

MAX_PASSED_BYTES = 24 * 2**20
"""What a batch passes on in images and structured results: 32 MB as base64, a provider's limit."""

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_WHAT_HAPPENED = {
    pb.STATUS_FAILED: "failed",
    pb.STATUS_INVALID: "was invalid",
    pb.STATUS_TIMED_OUT: "timed out",
    pb.STATUS_CANCELLED: "was cancelled",
    pb.STATUS_UNKNOWN: "was lost",
}


def from_result(result: pb.ToolResult) -> Outcome:
    return Outcome(
        result.text,
        not (result.is_error or result.stopped),
        result.exit_code if result.HasField("exit_code") else None,
        True,
        result.structured,
        [Image(image.media_type, image.data) for image in result.images] if result.images else (),
    )


def finished(batch: Batch, call: Call, outcome: Outcome) -> None:
    """The tool's own account. A verdict may still override it."""
    output = outcome.output
    call.output = clean(output) if isinstance(output, str) else output
    call.exit_code = outcome.exit_code
    call.started = outcome.started
    forgiven = outcome.exit_code is not None and not batch.options.exit_code_is_error
    call.status = pb.STATUS_OK if outcome.ok or forgiven else pb.STATUS_FAILED
    if outcome.structured and isinstance(output, str) and _may_pass(batch, len(output.encode())):
        call.structured_json = output
    elif outcome.structured_json and _may_pass(batch, len(outcome.structured_json.encode())):
        call.structured_json = outcome.structured_json
    if call.referred_to:
        references.keep_output(batch, call)
    for image in outcome.images:
        if image.media_type not in _IMAGE_TYPES:
            add_line(call, f"[an image was left out: models take only {', '.join(_IMAGE_TYPES)}]")
        elif _may_pass(batch, len(image.data)):
            call.images = [*call.images, image]
        else:
            add_line(call, "[an image was left out: one batch passes on 24 MiB; ask for it alone]")


def denied(call: Call, reason: str) -> None:
    said = f": {clean(reason)}" if reason else ". Do not send it again unless the user asks for it."
    _end(call, pb.STATUS_FAILED, "DeniedError", "DENIED", f"Denied, so it never started{said}")


def lost(call: Call, host: str = "this tool's host") -> None:
    text = (
        f"The connection to {host} was lost, so the outcome is unknown: it may have had effects. "
        "Check before sending it again."
    )
    _end(call, pb.STATUS_UNKNOWN, "HostLostError", "HOST_LOST", text)


def judged(batch: Batch, call: Call, verdict: str, why: str, cause: int | None) -> None:
    """The scheduler's verdict, in the terms of `Scheduler.advance`."""
    call.caused_by = cause
    if verdict == "invalid":
        start = f"ERROR: {batch.noun}[{call.index}]"
        if batch.kind == "turn":
            start = "Error: Invalid call"
        call.started, call.structured_json, call.images = False, "", ()
        call.status, call.error = pb.STATUS_INVALID, ("InvalidCallError", "INVALID_CALL")
        call.output = clean(f"{start}: {call.problem}.")
    elif verdict == "skipped" and cause is not None:
        _skipped(batch, call, batch.calls[cause], why)
    else:
        _cut_short(batch, call, verdict, why)


def add_line(call: Call, line: str) -> None:
    if isinstance(spool := call.output, Spool):
        spool.write(line if not spool or spool.tail(1) == "\n" else f"\n{line}")
    elif isinstance(text := call.output, str):
        call.output = text + line if not text or text.endswith("\n") else f"{text}\n{line}"


def _skipped(batch: Batch, call: Call, cause: Call, why: str) -> None:
    noun = batch.noun
    root = cause if cause.root_cause is None else batch.calls[cause.root_cause]
    call.root_cause = root.index
    named = f"{root.tool[:64]} {root.id[:64]}".strip()
    # A call that has timed out has no status until it confirms that it stopped.
    what = f"{named} {_WHAT_HAPPENED.get(root.status, 'timed out')}"
    if root is not cause:
        what = f"it was skipped after {noun} {root.index}, {what}"
    elif why == "unsettled":
        what += " and may still be writing"
    text = (
        f"Not executed: {noun} {cause.index} did not succeed ({what}), so this one never started. "
        f"Repair that, then send the skipped {noun}s again."
    )
    _end(call, pb.STATUS_SKIPPED, "FailFastSkippedError", "SKIPPED_AFTER_FAILURE", clean(text))


def _cut_short(batch: Batch, call: Call, verdict: str, why: str) -> None:
    options = batch.options
    limit_ms = call.timeout_ms or options.asked_timeout_ms or options.default_timeout_ms
    cause = {
        "call_timeout": f"Timed out after {limit_ms} ms",
        "batch_timeout": f"The batch timed out after {options.total_timeout_ms} ms",
        "cancel": "Cancelled",
        "failure": f"Cancelled because {batch.noun} {call.caused_by} failed",
        "disconnect": "The connection to the dispatcher was lost",
    }[why]
    effect = {
        "never_started": "never started",
        "interrupted": "was interrupted, and may have had effects",
        "abandoned": "was interrupted but may still be running, and may have had effects",
    }[verdict if call.started else "never_started"]
    text = f"{cause}; this {batch.noun} {effect}."
    if why.endswith("timeout"):
        _end(call, pb.STATUS_TIMED_OUT, "TimeoutError", "TIMED_OUT", text)
    else:
        _end(call, pb.STATUS_CANCELLED, "CancelledError", "CANCELLED", text)


def _end(call: Call, status: pb.Status.ValueType, name: str, code: str, text: str) -> None:
    call.status, call.error, call.structured_json = status, (name, code), ""
    add_line(call, f"Error: {text}")


def _may_pass(batch: Batch, size_bytes: int) -> bool:
    fits = batch.passed_bytes + size_bytes <= MAX_PASSED_BYTES
    batch.passed_bytes += size_bytes if fits else 0
    return fits
