"""Says why a turn was cold. It quotes nothing from a request but a tool's name."""

import re
from collections.abc import Sequence

from toolwave.budget.conversation import Conversation
from toolwave.budget.records import Step
from toolwave.common.jsontext import brief
from toolwave.wire.durations import duration

COMPACTED = "toolwave compacted the conversation"
NO_USAGE = "the reply had no token counts; a stream needs stream_options.include_usage"
NO_CACHED_COUNT = (
    "the reply had no cached count; vLLM needs --enable-prompt-tokens-details, "
    "and SGLang --enable-cache-report"
)
NO_TIME = "the reply was not streamed, and the backend gave no prefill time"

_DATE = re.compile(r"\b\d{4}-\d\d-\d\d|\b\d\d?[/.]\d\d?[/.]\d{4}\b|\d:\d\d|\b\d\d?,? 20\d\d\b")
_KINDS = {"user": "a user's", "assistant": "the model's", "tool": "a tool result"}


def of_cold(step: Step) -> str:
    if step.reusable_tokens is None:
        return "the first request of this conversation"
    idle = f" after {duration(step.idle_s * 1000)}" if step.idle_s > 60 else ""
    if not step.shape.size:
        return step.difference or f"the backend did not use its cache{idle}"
    return step.difference or f"nothing changed; the backend lost its cache{idle}"


def difference(before: Step, step: Step, conversation: Conversation | None) -> str:
    if step.rewrite and step.rewrite != before.rewrite:
        return COMPACTED
    if before.model != step.model:
        return "the model changed"
    if conversation is None or not before.shape.size:
        return ""
    old, new, found = before.shape, step.shape, []
    if (line := _first_change(old.system_lines, new.system_lines)) is not None:
        text = "".join(conversation.system_lines[line : line + 1])
        dated = ", which holds a date or time" if _DATE.search(text) else ""
        found.append(f"the system prompt changed at line {line + 1}{dated}")
    if (tool := _first_change(old.tools, new.tools)) is not None:
        how = f"at {brief(conversation.tools[tool][0])}" if tool < len(new.tools) else "at its end"
        found.append(f"the tool list changed {'in order' if _same(old.tools, new.tools) else how}")
    if found:
        return " and ".join(found)
    index = _first_change(old.items, new.items)
    if index is None or index == len(old.items):
        return ""
    if index == len(new.items):
        return "the conversation was cut short"
    index += conversation.opening
    kind = _KINDS.get(conversation.items[index].role, "a system message")
    return f"message {index + 1} of {len(conversation.items)} ({kind}) changed"


def _first_change(old: Sequence[int], new: Sequence[int]) -> int | None:
    if old == new:
        return None
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (one, two) in pairs if one != two), min(len(old), len(new)))


def _same(old: Sequence[int], new: Sequence[int]) -> bool:
    return sorted(old) == sorted(new)
