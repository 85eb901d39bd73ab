"""Reads a request into a batch of calls, or refuses it whole. It knows nothing of the tools."""

from typing import Any

import msgspec

from toolwave.common import jsontext
from toolwave.common.formats import read_turn
from toolwave.common.formats.arguments import read_arguments
from toolwave.common.jsontext import brief
from toolwave.common.settings import Settings
from toolwave.dispatcher import references
from toolwave.dispatcher.batch import Batch, Call, Origin
from toolwave.dispatcher.options import RunParallelArguments, RunToolsArguments, choose, for_tasks
from toolwave.dispatcher.own_tools import SUBAGENT
from toolwave.dispatcher.tool import InvalidCall
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError

_NO_TOOL = "(invalid)"
_STEP = '{"tool": "read", "arguments": {"file_path": "a.txt"}}'
_TASK = '{"description": "a few words", "prompt": "all that the agent needs to know"}'
_STEP_KEYS = {"tool", "arguments", "label", "after"}
_OPTIONS = ", ".join(RunToolsArguments.__struct_encode_fields__[1:])
_MAX_LABEL_CHARS = 200


def read_batch(request: pb.Batch, settings: Settings, origin: Origin) -> Batch:
    asked = request.options
    match request.WhichOneof("input"):
        case "turn_json":
            turn = read_turn(request.turn_json)
            check_turn_size(len(turn.calls), settings)
            calls = [Call.of(index, call) for index, call in enumerate(turn.calls)]
            return Batch("turn", calls, choose(settings, asked, None), origin, asked, turn)
        case "stream":
            return Batch("turn", [], choose(settings, asked, None), origin, asked)
        case "run_parallel_json":
            arguments = jsontext.loads(request.run_parallel_json, "the batch")
            return read_tasks(arguments, asked, settings, origin)
        case "run_tools_json":
            arguments = jsontext.loads(request.run_tools_json, "the batch")
            return read_steps(arguments, asked, settings, origin)
    raise ToolwaveError(Reason.EMPTY_BATCH, "the batch is empty; set turn_json or run_tools_json")


def read_steps(raw: object, asked: pb.BatchOptions, settings: Settings, origin: Origin) -> Batch:
    try:
        arguments = msgspec.convert(raw, RunToolsArguments, strict=False)
    except msgspec.ValidationError as error:
        raise ToolwaveError(
            Reason.INVALID_REQUEST,
            f"the batch is wrong: {str(error)[:200]}. It must be an object with `steps`, and "
            f"may have {_OPTIONS}",
        ) from None
    steps = arguments.steps
    if isinstance(steps, str):  # Models often encode a nested value a second time.
        steps = jsontext.loads(steps, "`steps`")
    if steps is None or steps == []:
        raise ToolwaveError(Reason.EMPTY_BATCH, f"the batch has no steps; add one, such as {_STEP}")
    if not isinstance(steps, list):
        problem = f"`steps` must be a list of steps such as {_STEP}, not {brief(steps)}"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem)
    _check_count(len(steps), "steps", settings.max_steps, "max_steps")
    labels: dict[str, int] = {}
    calls = [_read_step(index, step, labels) for index, step in enumerate(steps)]
    for call in calls:
        for earlier in call.after if call.refers else ():
            calls[earlier].referred_to = True
    return Batch("run_tools", calls, choose(settings, asked, arguments), origin, asked)


def read_tasks(raw: object, asked: pb.BatchOptions, settings: Settings, origin: Origin) -> Batch:
    try:
        arguments = msgspec.convert(raw, RunParallelArguments, strict=False)
        tasks = arguments.tasks
        tasks = jsontext.loads(tasks, "`tasks`") if isinstance(tasks, str) else tasks
    except msgspec.ValidationError as error:
        problem = f'the batch is wrong: {str(error)[:200]}. Write it like {{"tasks": [{_TASK}]}}'
        raise ToolwaveError(Reason.INVALID_REQUEST, problem) from None
    if not (tasks and isinstance(tasks, list)):
        raise ToolwaveError(Reason.EMPTY_BATCH, f"`tasks` must list some tasks, such as {_TASK}")
    _check_count(len(tasks), "tasks", settings.max_tasks, "max_tasks")
    calls = [_read_task(index, task, settings) for index, task in enumerate(tasks)]
    return Batch("run_parallel", calls, for_tasks(settings, asked, arguments), origin, asked)


def check_turn_size(calls: int, settings: Settings) -> None:
    _check_count(calls, "calls", settings.turn_max_calls, "turn_max_calls")


def _read_task(index: int, task: object, settings: Settings) -> Call:
    match task:
        case {"prompt": str(prompt), **rest} if prompt.strip():
            label = str(rest.get("description") or "")[:_MAX_LABEL_CHARS]
            call = Call(index, label, SUBAGENT, {"description": label, "prompt": prompt})
            if len(prompt) > settings.max_prompt_chars:
                call.problem = (
                    f"its prompt has {len(prompt):,} characters and the limit is "
                    f"{settings.max_prompt_chars:,}; name files rather than quote them"
                )
            return call
    return Call(index, "", SUBAGENT, {}, problem=f"a task looks like {_TASK}, not {brief(task)}")


def _check_count(count: int, things: str, limit: int, setting: str) -> None:
    if count > limit:
        raise ToolwaveError(
            Reason.TOO_LARGE,
            f"the batch has {count:,} {things} and the limit is {limit:,}; "
            f"split it, or raise the setting {setting}",
        )


def _read_step(index: int, step: Any, labels: dict[str, int]) -> Call:
    if not isinstance(step, dict):
        problem = f"a step must be an object such as {_STEP}, not {brief(step)}"
        return Call(index, "", _NO_TOOL, {}, problem=problem)
    tool, label = step.get("tool"), step.get("label")
    named = isinstance(tool, str) and tool != ""
    call = Call(index, "", str(tool) if named else _NO_TOOL, *read_arguments(step.get("arguments")))

    wanted = step.get("after")
    wanted = wanted if isinstance(wanted, list) else [] if wanted in (None, "") else [wanted]
    found = [_find_earlier(name, index, labels) for name in wanted]
    call.after = sorted({earlier for earlier in found if earlier is not None})
    if None in found:
        call.problem = (
            f"`after` names {brief(wanted[found.index(None)])}, which is not an earlier step; "
            "use the label or 0-based index of a step that comes before this one"
        )
    try:
        sources = references.bind(call.arguments, lambda name: _find_earlier(name, index, labels))
        call.refers, call.after = bool(sources), sorted({*call.after, *sources})
    except InvalidCall as error:
        call.problem = str(error)
    if isinstance(label, str) and len(label) <= _MAX_LABEL_CHARS:
        if label and label in labels:
            call.problem = f"step {labels[label]} has the label {brief(label)} too; rename one"
        call.id = label
        labels[label] = index
    elif label is not None:
        call.problem = f"`label` must be a short string, not {brief(label)}"
    if not step.keys() <= _STEP_KEYS:
        # Ignoring, say, `depends_on` would run the step too early.
        unknown = brief(sorted(step.keys() - _STEP_KEYS))
        call.problem = (
            f"it has the unknown keys {unknown}; a step has tool, arguments, label, after"
        )
    if not named:
        call.problem = f"it names no tool; write a step like {_STEP}"
    return call


def _find_earlier(name: object, index: int, labels: dict[str, int]) -> int | None:
    if isinstance(name, str) and name in labels:
        return labels[name]
    try:
        number = msgspec.convert(name, int, strict=False)
    except msgspec.ValidationError:
        return None
    return number if 0 <= number < index else None
