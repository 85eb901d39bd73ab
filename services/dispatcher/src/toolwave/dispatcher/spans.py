"""A finished batch as spans and metrics."""

lazy from opentelemetry.context import Context

from toolwave.common import jsontext
from toolwave.dispatcher.answers import STATUS_NAMES
from toolwave.dispatcher.batch import Batch, Call
from toolwave.v1 import dispatcher_pb2 as pb
lazy from toolwave.common.recorder import Recorder


def begin_call(recorder: Recorder, batch: Batch, call: Call) -> Context:
    """Begin the span of a running call now, with those above it."""
    if batch.span is None:
        parent = begin_call(recorder, *batch.parent) if batch.parent else batch.origin.traceparent
        batch.span = recorder.begin(_batch_name(batch), parent, batch.start_s)
    if call.span is None:
        call.span = recorder.begin(" ".join(_operation(batch, call)), batch.span, call.start_s)
    span: Context = call.span
    return span


def record_batch(recorder: Recorder, batch: Batch, parent: Context | str) -> None:
    labels = {
        "toolwave.batch.order": batch.options.order,
        "toolwave.batch.on_failure": batch.options.on_failure,
    }
    attributes = labels | {
        "gen_ai.conversation.id": batch.origin.session,
        "toolwave.batch.calls": len(batch.calls),
        "toolwave.batch.ok": batch.ok,
        "toolwave.batch.via": batch.via,
        "toolwave.batch.max_output_chars": batch.options.max_output_chars,
    }
    span = recorder.span(
        _batch_name(batch), parent, batch.start_s, batch.end_s, attributes, begun=batch.span
    )
    recorder.measure("toolwave.batch.duration", batch.end_s - batch.start_s, labels)
    for call in batch.calls:
        _record_call(recorder, batch, call, span)


def _record_call(recorder: Recorder, batch: Batch, call: Call, parent: Context) -> None:
    operation, tool = _operation(batch, call)
    status = STATUS_NAMES[call.status]
    start_s = call.start_s if call.started else call.end_s
    labels = {"gen_ai.operation.name": operation}
    labels["gen_ai.tool.name" if operation == "execute_tool" else "gen_ai.agent.name"] = tool
    attributes: dict[str, object] = labels | {
        "gen_ai.tool.call.id": "" if batch.kind == "run_parallel" else call.id[:128],
        "toolwave.call.index": call.index,
        "toolwave.call.status": status,
        "toolwave.call.started": call.started,
        "toolwave.call.output_chars": len(call.output),
        "toolwave.call.wait": start_s - batch.start_s,
        "toolwave.call.waited_for": _named(batch, call.waited_for, call.waited_on),
    }
    if call.status == pb.STATUS_SKIPPED:
        attributes["toolwave.call.skipped_for"] = _named(batch, "failure", call.caused_by)
    if recorder.captures_content:
        attributes["gen_ai.tool.call.arguments"] = jsontext.dumps(call.arguments)
        attributes["gen_ai.tool.call.result"] = call.text
    error = "" if call.ok else status
    span = recorder.span(
        f"{operation} {tool}", parent, start_s, call.end_s, attributes, error=error, begun=call.span
    )
    if call.started:
        took_s = call.end_s - start_s
        recorder.measure("gen_ai.client.operation.duration", took_s, labels | {"error.type": error})
    for nested in call.ended_children:
        record_batch(recorder, nested, span)


def _batch_name(batch: Batch) -> str:
    return "batch" if batch.kind == "turn" else f"batch {batch.kind}"


def _operation(batch: Batch, call: Call) -> tuple[str, str]:
    # An invalid call's name is whatever the model wrote.
    name = "(invalid)" if call.problem else call.tool
    return "invoke_agent" if batch.kind == "run_parallel" else "execute_tool", name


def _named(batch: Batch, why: str, index: int | None) -> str:
    if index is None:
        return why
    other = batch.calls[index]
    return f"{why}: {batch.noun} {index} ({'invalid' if other.problem else other.tool})"
