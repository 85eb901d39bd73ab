"""Puts the caller's turn or steps, and its options, into a Batch message."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

import msgspec

from toolwave.client.calls import Approve, CancelToken
from toolwave.client.results import Progress
from toolwave.client.trace_context import current_traceparent
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import check_size

OnFailure = Literal["protect", "stop", "cancel", "continue"]


class BatchOptions(TypedDict, total=False):
    """Each overrides the settings and the model's own options. None is the same as absent."""

    order: Literal["inferred", "declared"] | None
    on_failure: OnFailure | None
    max_parallel: int | None
    call_timeout_ms: int | None
    total_timeout_ms: int | None
    exit_code_is_error: bool | None
    per_call_chars: int | None
    max_output_chars: int | None


class RunOptions(BatchOptions, total=False):
    context: Any
    """Reaches the tools as `Context.value`, and never leaves this process."""
    approve: Approve | None
    """Asked about each call just before it would start."""
    session: str | None
    request_id: str | None
    """The batch runs at most once under this id, also if another process sends it again."""
    traceparent: str | None
    """The trace to join, if not the current OpenTelemetry span's."""
    cancel: CancelToken | None
    on_progress: Callable[[Progress], object] | None
    on_chunk: Callable[[Any], object] | None
    """Gets each item of a streamed reply as it arrives."""


_ENUMS: dict[str, Any] = {
    "order": ("ORDER_", pb.Order),
    "on_failure": ("ON_FAILURE_", pb.OnFailure),
}
_LOCAL = RunOptions.__annotations__.keys() - BatchOptions.__annotations__.keys()


def is_stream(turn: object) -> bool:
    # An SDK's reply is iterable too, over its fields.
    whole = isinstance(turn, dict | list | str | tuple | bytes | Mapping)
    return not (whole or hasattr(turn, "model_dump_json")) and isinstance(
        turn, AsyncIterable | Iterable
    )


def _plain(value: Any) -> Any:
    """An SDK's object, with just the fields that the provider sent."""
    if hasattr(value, "model_dump_json"):
        text = value.model_dump_json(exclude_unset=True, by_alias=True, warnings=False)
        return msgspec.Raw(text)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def as_json(value: object) -> bytes:
    """Text is taken to be JSON already."""
    try:
        data = value.encode() if isinstance(value, str) else _encode(value)
    except RecursionError:
        problem = "the batch is nested more than 100 levels deep; flatten it"
        raise ToolwaveError(Reason.TOO_DEEP, problem) from None
    except (TypeError, ValueError) as error:
        problem = f"the batch cannot be sent as JSON: {error}; pass plain values or an SDK's reply"
        raise ToolwaveError(Reason.INVALID_JSON, problem) from None
    check_size("the batch", len(data), "split it")
    return data


def batch_request(
    turn: object, steps: object, tasks: object, options: Mapping[str, Any], request: pb.Batch
) -> pb.Batch:
    """Fill in `request`. `steps` and `tasks` are each a list, or all of their tool's arguments."""
    if (turn is None) + (steps is None) + (tasks is None) != 2:
        raise ToolwaveError(Reason.EMPTY_BATCH, "give one of a turn, steps and tasks")
    if turn is None:
        name, value = ("steps", steps) if tasks is None else ("tasks", tasks)
        data = as_json({name: value} if isinstance(value, list | tuple) else value)
        setattr(request, "run_tools_json" if tasks is None else "run_parallel_json", data)
    elif is_stream(turn):
        request.stream.more = True
    else:
        setattr(request, "turn_json", as_json(turn))  # noqa: B010 - it takes UTF-8 bytes too
    for name, chosen in options.items():
        if name not in RunOptions.__annotations__:
            raise TypeError(
                f"there is no option {name}; use {', '.join(RunOptions.__annotations__)}"
            )
        if chosen is not None and name not in _LOCAL:
            _set_option(request.options, name, chosen)
    if session := options.get("session"):
        request.session = session
    if request_id := options.get("request_id"):
        request.request_id = request_id
    if traceparent := options.get("traceparent") or current_traceparent():
        request.traceparent = traceparent
    return request


def _set_option(options: pb.BatchOptions, name: str, value: Any) -> None:
    expected = "a positive whole number"
    try:
        if name in _ENUMS:
            prefix, enum = _ENUMS[name]
            expected = " or ".join(key.removeprefix(prefix).lower() for key in enum.keys()[1:])
            setattr(options, name, enum.Value(prefix + str(value).upper()))
        elif value == 0 and name != "exit_code_is_error":
            raise ValueError
        else:
            setattr(options, name, value)
    except TypeError, ValueError:
        problem = f"{name} cannot be {value!r}; it must be {expected}"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem) from None
