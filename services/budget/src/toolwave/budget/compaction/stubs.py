"""What stands in for an old tool output."""

import re

from toolwave.budget.conversation import Result

MARKER = "[Old output removed"
TYPICAL_BYTES = 260
_WORTH_BYTES = 2 * TYPICAL_BYTES
_END_CHARS = 80
_SEARCHED_CHARS = 2000
_HEADER = re.compile(r"(?s).{0,160}?\nOutput:\n")
"""Codex puts times and an exit code before the output itself."""
_TROUBLE = re.compile(r"error\b|Error\b|ERROR\b|FAIL|failed\b|panicked")
_HINTS = ("rror", "ERROR", "FAIL", "failed", "panicked")
"""Each match holds one of these, which are far quicker to look for."""


def worth_stubbing(result: Result) -> bool:
    large = len(result.text) > _WORTH_BYTES or result.images > 0
    return large and result.editable


def stub(result: Result, keep_chars: int = 0) -> str:
    """Its two ends and its last error, which say most about what happened."""
    text, keep_chars = result.text, keep_chars and max(keep_chars, _END_CHARS)
    images = f" and {result.images} image(s)" if result.images else ""
    head = _END_CHARS + (found.end() if (found := _HEADER.match(text)) else 0)
    parts = [f"{MARKER}: {len(text) - keep_chars:,} characters{images}.]", text[:head]]
    if keep_chars:
        return "\n".join([*parts, "…", text[-keep_chars:]])
    middle = text[head:-_END_CHARS][-_SEARCHED_CHARS:]
    hinted = any(map(middle.__contains__, _HINTS))
    if hinted and (places := [match.start() for match in _TROUBLE.finditer(middle)]):
        line_start = max(middle.rfind("\n", 0, places[-1]) + 1, places[-1] - _END_CHARS)
        parts.append(middle[line_start : places[-1] + _END_CHARS].partition("\n")[0])
    parts.append(text[head:][-_END_CHARS:])
    return f"{parts[0]}\n" + "\n…\n".join(filter(None, parts[1:]))
