"""JSON text from outside: read strictly, to a bounded depth, with errors that say where."""

import gc
import json
from typing import Any

import msgspec

from toolwave.wire.errors import Reason, ToolwaveError

MAX_DEPTH = 100
MAX_VALUES = 2_000_000
"""Parsed, a tiny value takes thirty times the memory of its text."""

_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class CutOff(ToolwaveError):
    """The text is the start of some JSON, and no more."""


def dumps(value: object) -> str:
    return _encode(value).decode()


def loads(text: str | bytes, what: str) -> Any:
    """Parse `text`. Errors call it `what`."""
    if len(text) > 2 * MAX_VALUES:
        _check_values(text, what)
    try:
        value = _decode(text)
    except RecursionError:
        raise too_deep(what) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _explain(text, what, error) from None
    if len(text) > 2 * MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            # The children of all these lists and dicts, found without a loop in Python.
            if not (level := gc.get_referents(*level)):
                return value
        raise too_deep(what)
    return value


def too_deep(what: str) -> ToolwaveError:
    message = f"the JSON of {what} is nested more than {MAX_DEPTH} levels deep; flatten it"
    return ToolwaveError(Reason.TOO_DEEP, message)


def brief(value: object, limit: int = 80) -> str:
    """A value as JSON, short enough for an error message."""
    text = dumps(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}…"


def _check_values(text: str | bytes, what: str) -> None:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    marks = data.translate(None, _NOT_MARKS)
    if len(marks) > MAX_VALUES:  # Most of them may be within strings.
        marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
        many_strings = marks.count(b'"') > 4 * MAX_VALUES
        if many_strings or sum(map(len, marks.split(b'"')[::2])) > MAX_VALUES:
            message = f"the JSON of {what} has over {MAX_VALUES:,} values; put bulk data in a file"
            raise ToolwaveError(Reason.TOO_LARGE, message)


def _explain(text: str | bytes, what: str, error: Exception) -> ToolwaveError:
    # The standard parser gives a line and column, and tells a lone surrogate from a cut.
    try:
        json.loads(text)
        problem = "it holds NaN, a number out of range or half of a surrogate pair"
    except json.JSONDecodeError as found:
        if "truncated" in str(error) and text.strip():
            message = (
                f"the JSON of {what} was cut off after {len(text):,} characters; send it whole"
            )
            return CutOff(Reason.INVALID_JSON, message)
        problem = f"{found.msg.removesuffix(' at')} at line {found.lineno}, column {found.colno}"
    except RecursionError, ValueError:
        problem = str(error)
    message = f"{what} must be JSON, but is not: {problem}; correct that and send it again"
    return ToolwaveError(Reason.INVALID_JSON, message)
