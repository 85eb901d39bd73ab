"""How one batch is run: the settings' defaults, then the model's options, then the caller's."""

from typing import Annotated, Any, Literal

import msgspec

from toolwave.common.settings import MIN_OUTPUT_CHARS, Settings
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError

Order = Literal["inferred", "declared"]
OnFailure = Literal["protect", "stop", "cancel", "continue"]
Positive = Annotated[int, msgspec.Meta(ge=1)]

_ORDERS: dict[int, Order] = {pb.ORDER_INFERRED: "inferred", pb.ORDER_DECLARED: "declared"}
_POLICIES: dict[int, OnFailure] = {
    pb.ON_FAILURE_PROTECT: "protect",
    pb.ON_FAILURE_STOP: "stop",
    pb.ON_FAILURE_CANCEL: "cancel",
    pb.ON_FAILURE_CONTINUE: "continue",
}


class RunToolsArguments(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    steps: Any = None
    max_parallel: Positive | None = None
    stop_on_error: bool | None = None
    step_timeout_ms: Positive | None = None
    total_timeout_ms: Positive | None = None
    exit_code_is_error: bool | None = None
    per_step_chars: Positive | None = None


class RunParallelArguments(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    tasks: Any = None
    max_parallel: Positive | None = None


class Options(msgspec.Struct, frozen=True, gc=False):
    order: Order
    on_failure: OnFailure
    max_parallel: int
    default_timeout_ms: int
    asked_timeout_ms: int | None
    """The batch's own limit for each call. It shortens a tool's own, which the default does not."""
    total_timeout_ms: int | None
    exit_code_is_error: bool
    max_output_chars: int
    per_call_chars: int

    def within(self, chars: int) -> Options:
        chars = min(max(chars, MIN_OUTPUT_CHARS), self.max_output_chars)
        per_call = min(self.per_call_chars, chars)
        return msgspec.structs.replace(self, max_output_chars=chars, per_call_chars=per_call)


def choose(settings: Settings, asked: pb.BatchOptions, model: RunToolsArguments | None) -> Options:
    """`model` is None for a turn. What is asked for above a ceiling is lowered to it."""
    if asked.order not in (0, *_ORDERS) or asked.on_failure not in (0, *_POLICIES):
        problem = "the order or failure policy is unknown to this server; upgrade the server"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem)
    order: Order
    policy: OnFailure
    if model is None:
        model = RunToolsArguments()
        order, policy, slots = "inferred", "protect", settings.turn_max_parallel
        timeout_ms, total_ms = settings.turn_call_timeout_ms, None
        allowance, per_call = settings.turn_max_output_chars, None
    else:
        stops = _first(model.stop_on_error, settings.stop_on_error)
        order, policy, slots = "declared", "stop" if stops else "continue", settings.max_parallel
        timeout_ms, total_ms = settings.step_timeout_ms, settings.total_timeout_ms
        allowance, per_call = settings.max_output_chars, settings.per_step_chars
    exit_code_is_error = _first(model.exit_code_is_error, settings.exit_code_is_error)
    chars_ceiling = settings.output_chars_ceiling
    allowance = max(min(asked.max_output_chars, chars_ceiling) or allowance, MIN_OUTPUT_CHARS)
    per_call = _lowered(asked.per_call_chars, model.per_step_chars, chars_ceiling) or per_call
    return Options(
        _ORDERS.get(asked.order, order),
        _POLICIES.get(asked.on_failure, policy),
        _lowered(asked.max_parallel, model.max_parallel, settings.max_parallel_ceiling) or slots,
        timeout_ms,
        _lowered(asked.call_timeout_ms, model.step_timeout_ms, settings.step_timeout_ms_ceiling),
        _lowered(asked.total_timeout_ms, model.total_timeout_ms, settings.total_timeout_ms_ceiling)
        or total_ms,
        asked.exit_code_is_error if asked.HasField("exit_code_is_error") else exit_code_is_error,
        allowance,
        min(max(per_call or allowance, MIN_OUTPUT_CHARS), allowance),
    )


def for_tasks(settings: Settings, asked: pb.BatchOptions, model: RunParallelArguments) -> Options:
    """As for a turn, but tasks are independent, whatever was asked for."""
    slots = _lowered(asked.max_parallel, model.max_parallel, settings.max_tasks)
    return msgspec.structs.replace(
        choose(settings, asked, None),
        order="declared",
        on_failure="continue",
        max_parallel=slots or settings.max_tasks,
        default_timeout_ms=settings.task_timeout_ms,
    )


def _first(chosen: bool | None, default: bool) -> bool:
    return default if chosen is None else chosen


def _lowered(callers: int, models: int | None, ceiling: int) -> int | None:
    return min(callers or models or 0, ceiling) or None
