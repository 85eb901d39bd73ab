"""LangGraph: `ordered(ToolNode(tools), effects)` or `ordered(create_agent(...), effects)`.

It wraps the node's own methods, because `wrap_tool_call` will not do: another middleware could
keep a call from reaching it, and setting it makes the node catch errors that it otherwise raises.
"""

import asyncio
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Unpack

from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as keys
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command

from toolwave.adapters.gate import Effects, Gate, Options
from toolwave.adapters.turn import Call, Outcome, Refusal, Turn

_MAX_INTERRUPTED = 1000
_COUNTERS = ("call_counter", "interrupt_counter", "subgraph_counter")


def ordered[Target: ToolNode | Pregel[Any, Any, Any, Any]](
    target: Target, effects: Effects, **options: Unpack[Options]
) -> Target:
    """Order the calls of a `ToolNode`, or of each one in a compiled graph. Returns `target`."""
    parts = (
        [node.bound for node in target.nodes.values()] if isinstance(target, Pregel) else [target]
    )
    nodes = [part for part in parts if isinstance(part, ToolNode)]
    if not nodes:
        raise TypeError(
            "there is no ToolNode here; give ordered() one, or a compiled graph with one"
        )
    gate = Gate(effects, **options)
    for node in nodes:
        _OrderedNode(node, gate)
    return target


@dataclasses.dataclass(slots=True)
class _Result:
    drawn: list[tuple[str, int]]
    """The numbers by which LangGraph knows the interrupts and subgraphs within the call."""
    value: Any = None


@dataclasses.dataclass(slots=True)
class _Step:
    turn: Turn
    calls: dict[int, Call]
    """By the identity of LangGraph's dict, since a model may repeat an id."""
    shared: bool = False
    """Each call is a task of the graph, as under `create_agent`."""
    results: dict[str | None, _Result] | None = None
    """Kept where an interrupt would make LangGraph run the finished calls again."""
    taken: frozenset[tuple[str, int]] = frozenset()
    tasks: list[Any] = dataclasses.field(default_factory=list)


_step: ContextVar[_Step] = ContextVar("step")
_opening = threading.Lock()


class _OrderedNode:
    def __init__(self, node: Any, gate: Gate) -> None:
        self._node, self._gate = node, gate
        self._steps: weakref.WeakKeyDictionary[object, dict[str, _Step]]
        self._steps = weakref.WeakKeyDictionary()
        self._interrupted: dict[object, dict[str | None, _Result]] = {}
        self._node.func, self._node._run_one = self._run, self._run_one
        self._node.afunc, self._node._arun_one = self._arun, self._arun_one

    def _run(self, input: Any, config: Any, runtime: Any) -> Any:
        saver = _resumed_from(config)
        saved = saver and saver.get_tuple(_checkpoint(config, runtime))
        token = _step.set(step := self._open(input, config, runtime, saved, blocking=True))
        try:
            return self._node._func(input, config, runtime)
        except BaseException as error:
            self._stopped(step, runtime, error)
            raise
        finally:
            _step.reset(token)

    async def _arun(self, input: Any, config: Any, runtime: Any) -> Any:
        saver = _resumed_from(config)
        saved = saver and await saver.aget_tuple(_checkpoint(config, runtime))
        token = _step.set(step := self._open(input, config, runtime, saved, blocking=False))
        try:
            return await self._node._afunc(input, config, runtime)
        except BaseException as error:
            if (
                isinstance(error, GraphBubbleUp) and step.tasks
            ):  # LangGraph would leave them running.
                await asyncio.gather(*step.tasks, return_exceptions=True)
            self._stopped(step, runtime, error)
            raise
        finally:
            _step.reset(token)

    def _run_one(self, raw: Any, kind: Any, runtime: Any) -> Any:
        step = _step.get()
        call = step.calls[id(raw)]
        try:
            if (value := _instead(step, call, step.turn.block(call), runtime)) is None:
                result = _Result([]) if step.results is None else _counted(step, runtime)
                value = type(self._node)._run_one(self._node, raw, kind, runtime)
                _returned(step, call, result, value)
        except BaseException as error:
            step.turn.end(call, "paused" if _pauses(error) else "failed")
            raise
        return value

    async def _arun_one(self, raw: Any, kind: Any, runtime: Any) -> Any:
        step = _step.get()
        call = step.calls[id(raw)]
        if not step.shared:
            step.tasks.append(asyncio.current_task())
        try:
            if (value := _instead(step, call, await step.turn.wait(call), runtime)) is None:
                result = _Result([]) if step.results is None else _counted(step, runtime)
                value = await type(self._node)._arun_one(self._node, raw, kind, runtime)
                _returned(step, call, result, value)
        except BaseException as error:
            step.turn.end(call, "paused" if _pauses(error) else "failed")
            raise
        return value

    def _open(self, input: Any, config: Any, runtime: Any, saved: Any, blocking: bool) -> _Step:
        raws, kind = self._node._parse_input(input)
        if kind == "tool_calls" and (sends := _sent_with(input, config)):
            # A run makes its own writer, which is the one thing that its tasks share.
            steps = self._steps.setdefault(runtime.stream_writer, {})
            key = runtime.execution_info.checkpoint_id
            with _opening:
                if key not in steps:
                    steps[key] = self._shared_step(sends(), config, saved, blocking)
                    weakref.finalize(runtime.stream_writer, steps[key].turn.close)
            return steps[key]
        calls = self._calls(raws)
        results, taken = None, frozenset[tuple[str, int]]()
        if config[keys.CONF].get(keys.CONFIG_KEY_CHECKPOINTER):
            ids = [call.id for call in calls.values()]
            if len(set(ids)) == len(ids):
                results = self._interrupted.pop(_task(runtime, calls), {})
                taken = frozenset(each for result in results.values() for each in result.drawn)
        turn = self._gate.turn(list(calls.values()), blocking=blocking)
        return _Step(turn, calls, False, results, taken)

    def _shared_step(self, inputs: list[Any], config: Any, saved: Any, blocking: bool) -> _Step:
        node = self._node
        calls = self._calls(raw for each in inputs for raw in node._parse_input(each)[0])
        listed = list(calls.values())
        # On a resume, the tasks that had finished do not run again.
        written = (
            [write[2] for write in saved.pending_writes if write[1] == node._messages_key]
            if saved
            else []
        )
        finished = {
            message.tool_call_id: _outcome(message)
            for each in written
            for message in convert_to_messages(each if isinstance(each, list) else [each])
            if isinstance(message, ToolMessage)
        }
        for call in listed:
            call.outcome = finished.get(call.id or "")
        state = config[keys.CONF][keys.CONFIG_KEY_READ]([node._messages_key])
        rejected = set()
        for message in reversed(state.get(node._messages_key, ())):
            if isinstance(message, ToolMessage) and message.status == "error":
                rejected.add(message.tool_call_id)
            elif isinstance(message, AIMessage):
                for index, raw in enumerate(message.tool_calls):
                    if raw["id"] in rejected:
                        listed.insert(
                            index, call := self._gate.call(raw["id"], raw["name"], raw["args"])
                        )
                        call.outcome = "failed"
                break
        return _Step(self._gate.turn(listed, blocking=blocking), calls, shared=True)

    def _calls(self, raws: Iterable[Any]) -> dict[int, Call]:
        return {id(raw): self._gate.call(raw["id"], raw["name"], raw["args"]) for raw in raws}

    def _stopped(self, step: _Step, runtime: Any, error: BaseException) -> None:
        if not (step.shared and _pauses(error)):  # LangGraph may now drop calls that others await.
            step.turn.close()
        if step.results and _pauses(error):
            self._interrupted[_task(runtime, step.calls)] = step.results
            for oldest in list(self._interrupted)[:-_MAX_INTERRUPTED]:
                self._interrupted.pop(oldest, None)


def _instead(step: _Step, call: Call, refusal: Refusal | None, runtime: Any) -> Any:
    """What the call gives without running, or None."""
    if step.results and (kept := step.results.get(call.id)):
        step.turn.end(call, _outcome(kept.value))
        return kept.value
    if refusal is None:
        return None
    if refusal.paused:
        raise GraphInterrupt(())  # It asks the user nothing, and runs on the resume.
    return ToolMessage(refusal.text, name=call.name, tool_call_id=call.id, status="error")


def _returned(step: _Step, call: Call, result: _Result, value: Any) -> None:
    if step.results is not None:
        result.value, step.results[call.id] = value, result
    step.turn.end(call, _outcome(value))


def _counted(step: _Step, runtime: Any) -> _Result:
    """LangGraph matches answers to interrupts by counting, so a call that is not run again must
    keep its numbers, or the next call would take its approval."""
    result, conf = _Result([]), runtime.config[keys.CONF]
    pad = conf[keys.CONFIG_KEY_SCRATCHPAD]

    def counter(name: str) -> Callable[[], int]:
        def draw() -> int:
            while (drawn := (name, getattr(pad, name)())) in step.taken:
                pass
            result.drawn.append(drawn)
            return int(drawn[1])

        return draw

    own = dataclasses.replace(pad, **{name: counter(name) for name in _COUNTERS})
    runtime.config[keys.CONF] = {**conf, keys.CONFIG_KEY_SCRATCHPAD: own}
    var_child_runnable_config.set(runtime.config)  # For an interrupt in `wrap_tool_call`.
    return result


def _outcome(value: Any) -> Outcome:
    if isinstance(value, ToolMessage):
        return "failed" if value.status == "error" else "ok"
    if isinstance(value, Command):
        value = value.update
    if isinstance(value, dict):
        value = list(value.values())
    return "failed" if isinstance(value, list) and "failed" in map(_outcome, value) else "ok"


def _pauses(error: BaseException) -> bool:
    return isinstance(error, GraphInterrupt) or is_invalid_resume(error)


def _task(runtime: Any, calls: dict[int, Call]) -> object:
    return runtime.execution_info.checkpoint_ns, *(call.id for call in calls.values())


def _sent_with(input: Any, config: Any) -> Callable[[], list[Any]] | None:
    """Gives the input of every task of this node in this step, if `input` came by `Send`."""
    path = config.get("metadata", {}).get("langgraph_path", ())
    if len(path) < 2 or path[0] != keys.PUSH or not isinstance(path[1], int):
        return None
    sends = config[keys.CONF][keys.CONFIG_KEY_READ](keys.TASKS)
    own = sends[path[1]]
    if own.arg is not input:
        return None
    return lambda: [send.arg for send in sends if send.node == own.node]


def _resumed_from(config: Any) -> Any:
    conf = config[keys.CONF]
    return conf.get(keys.CONFIG_KEY_RESUMING) and conf.get(keys.CONFIG_KEY_CHECKPOINTER)


def _checkpoint(config: Any, runtime: Any) -> Any:
    info = runtime.execution_info
    where = {
        "checkpoint_ns": info.checkpoint_ns.rpartition(keys.NS_SEP)[0],
        "checkpoint_id": info.checkpoint_id,
    }
    return {keys.CONF: config[keys.CONF] | where}
