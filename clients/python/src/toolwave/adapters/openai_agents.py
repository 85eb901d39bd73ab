"""The OpenAI Agents SDK: `ordered(Agent(...), effects)`.

A call is held in a tool guardrail, which comes before the tool's own time limit starts.
"""

import asyncio
import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Unpack

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    ModelResponse,
    RunContextWrapper,
    Tool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents import agent_tool_state as nested
from agents.lifecycle import AgentHooksBase
from agents.tool import _FailureHandlingFunctionToolInvoker
from agents.tool_context import ToolContext

from toolwave.adapters.gate import Effects, Gate, Options
from toolwave.adapters.turn import Call, Outcome, Turn

_GUARDRAIL = "toolwave"


def ordered[Target: Agent[Any]](
    agent: Target, effects: Effects, **options: Unpack[Options]
) -> Target:
    """Order the calls of `agent`'s present function tools, and of its MCP servers. Returns it."""
    order = _Order(Gate(effects, **options), agent.hooks)

    async def get_mcp_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
        return [order.gated(tool) for tool in await type(agent).get_mcp_tools(agent, run_context)]

    agent.tools = [order.gated(tool) for tool in agent.tools]
    agent.get_mcp_tools = get_mcp_tools  # type: ignore[method-assign]
    agent.hooks = order
    return agent


@dataclasses.dataclass(slots=True)
class _Step:
    turn: Turn
    unseen: dict[str | None, Call]
    """In the model's order."""
    attempts: dict[str, _Attempt] = dataclasses.field(default_factory=dict)
    resumed: bool = False


@dataclasses.dataclass(slots=True)
class _Attempt:
    turn: Turn
    call: Call
    outcome: Outcome = "paused"

    def ended(self, task: asyncio.Task[Any]) -> None:
        self.turn.end(self.call, "failed" if task.cancelled() or task.exception() else self.outcome)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class _Order(AgentHooks[Any]):
    def __init__(self, gate: Gate, hooks: Any) -> None:
        self._gate = gate
        self._hooks: Any = hooks._hooks if isinstance(hooks, _Order) else hooks or AgentHooks()
        for name in vars(AgentHooksBase):
            if name.startswith("on_") and name != "on_llm_end":
                setattr(self, name, getattr(self._hooks, name))
        self._may_pause: dict[str, bool] = {}
        self._steps: dict[int, _Step | None] = {}

    def gated(self, tool: Tool) -> Tool:
        if not isinstance(tool, FunctionTool):
            return tool
        tool = copy.copy(tool)
        self._may_pause[tool.name] = bool(tool.needs_approval)
        theirs = [each for each in tool.tool_input_guardrails or () if each.name != _GUARDRAIL]
        tool.tool_input_guardrails = [ToolInputGuardrail(self._hold, _GUARDRAIL), *theirs]
        if callable(tool.needs_approval):
            tool.needs_approval = self._watching(tool.needs_approval)
        # Outside of the SDK's invoker, an error is already a string like any other.
        if isinstance(invoker := tool.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
            invoker._invoke_tool_impl = _noting(invoker._invoke_tool_impl)
        else:
            tool.on_invoke_tool = _noting(invoker)
        return tool

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self._hooks.on_llm_end(context, agent, response)
        calls: dict[str | None, Call] = {
            item.call_id: self._gate.call(item.call_id, item.name, item.arguments)
            for item in response.output
            if item.type == "function_call" and item.name in self._may_pause
        }
        self._begin(context, _Step(self._gate.turn(list(calls.values())), calls) if calls else None)

    async def _hold(self, data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        context = data.context
        attempt = self._arrive(context, context.tool_call_id) or self._arrive_resumed(context)
        attempt.outcome = "failed"
        _attempt.set(attempt)
        if refusal := await attempt.turn.wait(attempt.call):
            return ToolGuardrailFunctionOutput.reject_content(refusal.text)
        return ToolGuardrailFunctionOutput.allow()

    def _watching(self, needs_approval: Callable[..., Any]) -> Callable[..., Any]:
        async def watched(context: RunContextWrapper[Any], arguments: Any, call_id: str) -> Any:
            self._arrive(context, call_id)
            answer = needs_approval(context, arguments, call_id)
            return await answer if inspect.isawaitable(answer) else answer

        return watched

    def _arrive(self, context: RunContextWrapper[Any], call_id: str) -> _Attempt | None:
        """The SDK starts calls in order, and none yields before it gets here. So an earlier call
        that has not come awaits approval, or is a repeat that the SDK has answered."""
        step = self._steps.get(_run_key(context))
        if step is None:
            return None
        while call_id in step.unseen:
            call = step.unseen.pop(next(iter(step.unseen)))
            if call.id == call_id:
                step.attempts[call_id] = _attempt_at(step.turn, call)
            else:
                step.turn.end(call, "paused" if self._may_pause[call.name] else "ok")
        return step.attempts.get(call_id)

    def _arrive_resumed(self, context: ToolContext[Any]) -> _Attempt:
        """Approved calls come with no reply of the model before them, perhaps in a new process."""
        call = self._gate.call(context.tool_call_id, context.tool_name, context.tool_arguments)
        step = self._steps.get(_run_key(context))
        if step and step.resumed:
            step.turn.add(call)
        else:
            self._begin(context, step := _Step(self._gate.turn([call]), {}, resumed=True))
        return _attempt_at(step.turn, call)

    def _begin(self, context: RunContextWrapper[Any], step: _Step | None) -> None:
        key = _run_key(context)
        if key not in self._steps:
            weakref.finalize(context.usage, self._forget, key, context._tool_invocations)
        elif last := self._steps[key]:
            last.turn.close()
        self._steps[key] = step

    def _forget(self, key: int, _keeps_the_key_unique: object) -> None:
        if step := self._steps.pop(key):
            step.turn.close()


def _run_key(context: RunContextWrapper[Any]) -> int:
    """A run's contexts share this dict with each other, and with no sub-agent's."""
    return id(context._tool_invocations)


def _attempt_at(turn: Turn, call: Call) -> _Attempt:
    """The SDK gives a call one task, from its approval to its last hook."""
    attempt, task = _Attempt(turn, call), asyncio.current_task()
    assert task is not None
    task.add_done_callback(attempt.ended)
    return attempt


def _noting(invoke: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(invoke)
    async def noted(context: Any, arguments: str) -> Any:
        outcome: Outcome = "failed"
        try:
            value = await invoke(context, arguments)
            outcome = "paused" if _awaits_approval_within(context) else "ok"
            return value
        finally:
            if attempt := _attempt.get():
                attempt.outcome = outcome

    return noted


def _awaits_approval_within(context: Any) -> bool:
    """An agent that is a tool returns early when one of its own calls needs approval."""
    if getattr(context, "tool_call", None) is None:
        return False
    scope = nested.get_agent_tool_state_scope(context)
    run = nested.peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return nested.has_pending_agent_tool_run(run)
