"""What the dispatcher itself offers a model: three tools, and a policy for using them."""

from toolwave.common.settings import Settings
from toolwave.dispatcher.output.keeper import DEFAULT_READ_CHARS, Keeper
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    BatchScope,
    Effect,
    Outcome,
    Prepared,
    ServerTool,
    ToolFailure,
    ToolSpec,
)
from toolwave.wire.errors import ToolwaveError

RESERVED = ("run_tools", "run_parallel", "read_output")
SUBAGENT = "subagent"
"""The caller's tool that takes the tasks of `run_parallel`."""
NO_AGENT = (
    "has no agent to give tasks to; the user can set --agent-url and --agent-model, "
    f"or register a tool named {SUBAGENT}"
)


def policy(with_agents: bool) -> str:
    lines = [
        "Each round trip to you costs seconds, so get as much done in one as you safely can.",
        "- Two or more independent actions: send them together, in one run_tools call.",
        "- Where one must wait for another's effect, give it `after`; to pass a value on, `$from`.",
        "- Several heavy, independent tasks of many steps each: give them to run_parallel.",
        "- A single action: call its tool directly, if you have it, and do not wrap it.",
        "- If you must read a result to choose the next action, end the batch there.",
        "- After a failure, repair it, then send only the skipped steps again.",
        "Decide at a glance; planning a batch should take less time than it saves.",
    ]
    return "\n".join(line for line in lines if with_agents or "run_parallel" not in line)


def run_parallel_spec(settings: Settings) -> ToolSpec:
    task = {
        "type": "object",
        "properties": {
            "description": {"type": "string", "description": "A few words."},
            "prompt": {
                "type": "string",
                "maxLength": settings.max_prompt_chars,
                "description": "The whole task. The agent sees nothing else.",
            },
        },
        "required": ["description", "prompt"],
    }
    properties = {
        "tasks": {"type": "array", "items": task, "minItems": 1, "maxItems": settings.max_tasks},
        "maxParallel": {"type": "integer", "description": "How many run at once. Default all."},
    }
    return ToolSpec(
        "run_parallel",
        "Give independent tasks to sub-agents that work at the same time, with your tools. "
        "Returns each one's final answer. Tasks must not change the same files.",
        {"type": "object", "properties": properties, "required": ["tasks"]},
    )


_ARGUMENTS = (
    'That tool\'s arguments. Any value but a `command` may be {"$from": LABEL}, for an earlier '
    'step\'s output; add "pointer": "/a/0" for a part of its JSON.'
)


def run_tools_spec(settings: Settings) -> ToolSpec:
    def option(kind: str, description: str, default: object) -> dict[str, object]:
        said = "" if default is None else f" Default {str(default).lower()}."
        return {"type": kind, "description": description + said}

    earlier = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    step = {
        "type": "object",
        "properties": {
            "tool": {"type": "string", "description": "Any other tool's name."},
            "arguments": {"type": "object", "description": _ARGUMENTS},
            "label": {"type": "string", "description": "A name for `after` to use."},
            "after": {
                "anyOf": [*earlier["anyOf"], {"type": "array", "items": earlier}],
                "description": "Earlier steps, by label or 0-based index, that must succeed first.",
            },
        },
        "required": ["tool"],
    }
    properties = {
        "steps": {"type": "array", "items": step, "minItems": 1, "maxItems": settings.max_steps},
        "maxParallel": option("integer", "How many steps run at once.", settings.max_parallel),
        "stopOnError": option("boolean", "Start no more after a failure.", settings.stop_on_error),
        "stepTimeoutMs": option("integer", "Each step's time limit.", settings.step_timeout_ms),
        "totalTimeoutMs": option("integer", "The batch's time limit.", settings.total_timeout_ms),
        "exitCodeIsError": option(
            "boolean", "A non-zero exit status is a failure.", settings.exit_code_is_error
        ),
        "perStepChars": option("integer", "Clip each output to this.", settings.per_step_chars),
    }
    return ToolSpec(
        "run_tools",
        "Run several tool calls in one go, concurrently. Steps start at the same time unless "
        "`after` orders them, so give `after` to any step that needs another's effect, such as a "
        "read of what a command builds. Returns each step's status and output.",
        {"type": "object", "properties": properties, "required": ["steps"]},
    )


class ReadOutput(ServerTool):
    spec = ToolSpec(
        "read_output",
        "Read more of a tool output that was clipped, without running the tool again.",
        {
            "type": "object",
            "properties": {
                "handle": {"type": "string", "description": "From the clipped output's marker."},
                "offset": {"type": "integer", "minimum": 0, "description": "In characters."},
                "limit": {
                    "type": "integer",
                    "minimum": 1,
                    "description": f"In characters. Default {DEFAULT_READ_CHARS}.",
                },
            },
            "required": ["handle"],
            "additionalProperties": False,
        },
        Effect(reads=("output",)),
    )

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def prepare(self, arguments: Arguments) -> Prepared:
        offset, limit = int(arguments.get("offset", 0)), int(arguments.get("limit", 0))

        async def run(_spool: Spool, scope: BatchScope) -> Outcome:
            try:
                text, total = await self._keeper.read(
                    scope.principal, arguments["handle"], offset, limit
                )
            except ToolwaveError as error:
                raise ToolFailure(error.message) from None
            if not text:
                return Outcome(f"[the output ends at offset {total}]")
            end = offset + len(text)
            more = f"\n[{total - end:,} more characters; go on with offset {end}]"
            return Outcome(text + more if end < total else text)

        return Prepared(self.spec.effect, run)
