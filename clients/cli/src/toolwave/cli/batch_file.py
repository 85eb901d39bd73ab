"""Reads a batch from a file or from standard input."""

import json
import sys
from typing import Any

from toolwave.common import jsontext
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import MAX_REQUEST_BYTES, check_size


def read_batch_file(name: str) -> dict[str, Any]:
    """Return `{"steps": ...}`, `{"tasks": ...}` or `{"turn": ...}`, as the client takes them."""
    what = "standard input" if name == "-" else name
    try:
        with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
            data = file.read(MAX_REQUEST_BYTES)
    except OSError as error:
        problem = f"cannot read {what}: {error.strerror}; give a JSON file, or - for standard input"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem) from None
    check_size(what, len(data), "split the batch")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"{what} is not UTF-8 at line {line}; save it as UTF-8"
        raise ToolwaveError(Reason.INVALID_JSON, problem) from None
    if not text.strip():
        problem = f"{what} is empty; `toolwave run --help` shows what a batch looks like"
        raise ToolwaveError(Reason.EMPTY_BATCH, problem)
    match document := jsontext.loads(text, what):
        case {"steps": _} | [] | [{"tool": _}, *_]:
            return {"steps": document}
        case {"tasks": _}:
            return {"tasks": document}
    return {"turn": text}
