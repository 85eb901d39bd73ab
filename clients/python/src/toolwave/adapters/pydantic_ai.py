"""pydantic-ai: `Agent(..., capabilities=[Ordered(effects)])`."""

import copy
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Self, Unpack

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    SkipToolExecution,
    SkipToolValidation,
    ToolFailed,
)
from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition

from toolwave.adapters.gate import Effects, Gate, Options
from toolwave.adapters.turn import Call, Outcome, Turn

Handler = Callable[[Any], Awaitable[Any]]


class Ordered(AbstractCapability[Any]):
    """Orders the calls of all an agent's tools.

    pydantic-ai validates a group of calls and then runs those that passed. So those that have
    passed when one of them starts are exactly the calls that will come.
    """

    def __init__(self, effects: Effects, **options: Unpack[Options]) -> None:
        super().__init__()
        self._gate = Gate(effects, **options)
        self._run = _Run()

    def get_ordering(self) -> CapabilityOrdering:
        """A capability further out could answer a call that the others are waiting for."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy.copy(self)
        own._run = _Run()
        return own

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
        handler: Handler,
    ) -> Any:
        run, outcome = self._run, None
        if ctx.run_step != run.step:
            run.step, run.validated, run.calls = ctx.run_step, {}, {}
        try:
            return await handler(args)
        except SkipToolValidation:
            raise
        except ValidationError, ModelRetry, ToolFailed:
            outcome = "failed"
            raise
        except Exception:  # Anything but a deferral ends the run.
            outcome = "paused"
            raise
        finally:
            if tool_def.defer and not ctx.tool_call_approved:
                outcome = outcome or "paused"
            run.validated[call.tool_call_id] = self._call(call, outcome)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Handler,
    ) -> Any:
        run = self._run
        if call.tool_call_id in run.validated:
            self._open(ctx, call)
        turn, held = run.turn, run.coming.pop(call.tool_call_id, None)
        if turn is None or held is None:  # A running tool made this call, and holds its place.
            return await handler(args)
        outcome: Outcome = "failed"
        try:
            if refusal := await turn.wait(held):
                raise ToolFailed(refusal.text)  # Unlike ModelRetry, it uses up no retry.
            value = await handler(args)
            outcome = "ok"
            return value
        except SkipToolExecution:
            outcome = "ok"
            raise
        except ApprovalRequired, CallDeferred:
            outcome = "paused"
            raise
        finally:
            turn.end(held, outcome)

    def _open(self, ctx: RunContext[Any], first: ToolCallPart) -> None:
        run, answered = self._run, {}
        parts: list[ToolCallPart] = []
        for message in reversed(ctx.messages):
            if isinstance(message, ModelResponse):
                parts = message.tool_calls
                break
            for result in message.parts:  # On a resume, of the calls that needed no approval.
                if isinstance(result, ToolReturnPart):
                    answered[result.tool_call_id] = result.outcome == "success"
        if not any(part.tool_call_id == first.tool_call_id for part in parts):
            del run.validated[first.tool_call_id]
            return
        calls, run.coming = [], {}
        for part in parts:
            key = part.tool_call_id
            if call := run.validated.pop(key, None):
                run.calls[key] = call
                if call.outcome is None:
                    run.coming[key] = call
            elif key in answered:
                call = self._call(part, "ok" if answered[key] else "failed")
            else:
                call = self._call(part, _absent(ctx, part, run.calls.get(key)))
            calls.append(call)
        if run.close:
            run.close()
        run.turn = self._gate.turn(calls)
        run.close = weakref.finalize(run, run.turn.close)

    def _call(self, part: ToolCallPart, outcome: Any) -> Call:
        call = self._gate.call(part.tool_call_id, part.tool_name, part.args)
        call.outcome = outcome
        return call


class _Run:
    def __init__(self) -> None:
        self.step = -1
        self.validated: dict[str, Call] = {}
        """Since the last group of calls began."""
        self.calls: dict[str, Call] = {}
        """Of this step's groups so far."""
        self.coming: dict[str, Call] = {}
        self.turn: Turn | None = None
        self.close: Callable[[], object] | None = None


def _absent(ctx: RunContext[Any], part: ToolCallPart, earlier: Call | None) -> Outcome:
    """What became of a call that is not in the group which starts now."""
    if earlier and earlier.outcome in ("ok", "failed"):
        return earlier.outcome
    tool_def = ctx.tool_manager and ctx.tool_manager.get_tool_def(part.tool_name)
    if not tool_def:
        return "failed"
    if tool_def.kind == "output":
        return "ok"
    if ctx.tool_call_approved:  # The answers are in, so it was denied, or was run elsewhere.
        return "ok" if tool_def.kind == "external" else "failed"
    return "paused" if earlier or tool_def.defer else "failed"
