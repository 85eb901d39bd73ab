"""Matches each call to its tool: checks its arguments, and works out what it touches."""

import logging
from collections.abc import Callable
from functools import partial

from toolwave.common.settings import Settings
from toolwave.dispatcher import effects, references
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.intake import read_steps, read_tasks
from toolwave.dispatcher.own_tools import SUBAGENT
from toolwave.dispatcher.tool import Effect, InvalidCall, Run
from toolwave.dispatcher.toolbox import Entry, Toolbox
from toolwave.scheduler import Traits
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import ToolwaveError

log = logging.getLogger("toolwave")

TURN_CUT_OFF = (
    "the turn was cut off before its end, so no call that could change anything was run; "
    "send this call again"
)

AgentFor = Callable[[Batch, Call, Toolbox], Run]


class Admission:
    def __init__(self, settings: Settings, toolbox: Toolbox, agent_for: AgentFor | None) -> None:
        """`agent_for` gives the dispatcher's own agent for a task."""
        self._settings, self._toolbox, self._agent_for = settings, toolbox, agent_for

    def admit(self, batch: Batch, calls: list[Call]) -> None:
        """Give every call its traits. One that is invalid gets a problem, and its widest effect."""
        cut_off = batch.turn is not None and batch.turn.cut_off
        entries = self._toolbox.entries
        admit = self._admit_task if batch.kind == "run_parallel" else self._admit_call
        for call in calls:
            entry = entries.get(call.tool)
            if call.problem is None:
                try:
                    admit(batch, call, entry)
                    if cut_off and not call.effect.read_only:
                        raise InvalidCall(TURN_CUT_OFF)
                    continue
                except Exception as error:
                    call.problem = problem_of(call, error)
            call.run = call.nested = call.complete = None
            call.effect = entry.template.fill({}, batch.origin.folder) if entry else Effect()
            exclusive = entry is not None and entry.spec.exclusive
            call.traits = Traits(*call.effect, exclusive, invalid=True)

    def _admit_call(self, batch: Batch, call: Call, entry: Entry | None) -> None:
        if entry is None:
            raise InvalidCall(self._toolbox.missing(call.tool))
        if entry.batches:
            return self._admit_inner(batch, call)
        spec = entry.spec
        effect, timeout_ms = spec.effect, spec.timeout_ms
        call.hosted = entry.server_tool is None
        if call.refers:
            foreseen = entry.server_tool.foresee(call.arguments) if entry.server_tool else None
            effect = foreseen or entry.template.fill(call.arguments, batch.origin.folder)
            call.complete = partial(_complete, batch, call, entry, foreseen)
        elif not entry.accepts(call.arguments):
            raise InvalidCall(entry.objection(call.arguments))
        elif entry.server_tool:
            effect, call.run = entry.server_tool.prepare(call.arguments)
        elif entry.template.varies:
            effect = entry.template.fill(call.arguments, batch.origin.folder)
        if entry.server_tool and (own_ms := entry.server_tool.time_limit_ms(call.arguments)):
            timeout_ms = min(own_ms, self._settings.step_timeout_ms_ceiling)
        if timeout_ms:
            timeout_ms = min(timeout_ms, batch.options.asked_timeout_ms or timeout_ms)
            call.timeout_ms = timeout_ms
        plain = effect is spec.effect and timeout_ms == spec.timeout_ms
        call.traits = entry.plain_traits if plain else entry.traits(effect, timeout_ms)
        call.effect = Effect(writes=("*",)) if spec.exclusive else effect
        return None

    def _admit_task(self, batch: Batch, call: Call, entry: Entry | None) -> None:
        if entry is not None:
            if "description" not in entry.spec.schema.get("properties", ["description"]):
                del call.arguments["description"]
            self._admit_call(batch, call, entry)
        elif self._agent_for:
            call.hosted, call.run = False, self._agent_for(batch, call, self._toolbox)
            call.traits = Traits((), (), preapproved=True)
        else:
            raise InvalidCall(self._toolbox.missing("run_parallel"))

    def _admit_inner(self, batch: Batch, call: Call) -> None:
        if batch.kind != "turn":
            raise InvalidCall(f"{call.tool} cannot be a step; call it by itself")
        settings, asked = self._settings, pb.BatchOptions()
        asked.CopyFrom(batch.asked)
        if call.tool == "run_tools":
            asked.max_output_chars = min(batch.options.max_output_chars, settings.max_output_chars)
            inner = read_steps(call.arguments, asked, settings, batch.origin)
            limit_ms = inner.options.total_timeout_ms or 0
        else:
            asked.max_output_chars = batch.options.max_output_chars * 3 // 4
            inner = read_tasks(call.arguments, asked, settings, batch.origin)
            subagent = self._toolbox.entries.get(SUBAGENT)
            own_ms = (subagent and subagent.spec.timeout_ms) or 0
            limit_ms = max(settings.task_timeout_ms, own_ms) * len(inner.calls)
        inner.inner, inner.outer_index = True, None if batch.inner else call.index
        call.hosted, call.nested = False, inner
        self.admit(inner, inner.calls)
        call.effect = effects.union(step.effect for step in inner.calls)
        # The inner deadline comes first, so that each inner call still gets its result.
        call.timeout_ms = min(limit_ms + 2 * settings.stop_grace_ms, 2**31)
        call.traits = Traits(*call.effect, timeout_ms=call.timeout_ms, preapproved=True)


def problem_of(call: Call, error: Exception) -> str:
    if isinstance(error, InvalidCall | ToolwaveError):
        return str(error)
    log.error("could not prepare a call of %r", call.tool, exc_info=error)
    return f"its arguments could not be used ({type(error).__name__})"


def _complete(batch: Batch, call: Call, entry: Entry, foreseen: Effect | None) -> None:
    arguments = references.filled(batch, call, as_text=False)
    if not entry.accepts(arguments):
        as_text = references.filled(batch, call, as_text=True)
        if not entry.accepts(as_text):
            raise InvalidCall(f"with `$from` filled in, {entry.objection(arguments)}")
        arguments = as_text
    if tool := entry.server_tool:
        if tool.foresee(call.arguments) != foreseen:
            raise InvalidCall("its path leads elsewhere than when the batch began; send it again")
        call.run = tool.prepare(arguments).run
    call.arguments, call.arguments_json = arguments, None
