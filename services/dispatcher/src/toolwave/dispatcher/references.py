"""`$from`: a value in a step's arguments that stands for an earlier step's output."""

import re
from collections.abc import Callable
from typing import Any

from toolwave.common import jsontext
from toolwave.common.jsontext import brief
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, InvalidCall
from toolwave.wire.errors import ToolwaveError

MAX_CHARS = 16_000_000
"""The most that one step may take from others. A batch may take twice that in all."""

_INDEX = re.compile("0|[1-9][0-9]{0,9}")
_SHAPE = '{"$from": LABEL_OR_INDEX, "pointer": "/json/pointer"}'


def bind(arguments: Arguments, find: Callable[[object], int | None]) -> list[int]:
    """Check the references, and turn each name into its step's index. Return those indices."""
    sources = []

    def check(reference: dict[str, Any]) -> object:
        name, pointer = reference["$from"], reference.get("pointer")
        if not reference.keys() <= {"$from", "pointer"}:
            raise InvalidCall(f"a reference is {_SHAPE}, with no other key")
        if pointer is not None and not (isinstance(pointer, str) and pointer[:1] in "/"):
            raise InvalidCall(f'{brief(pointer)} is no JSON pointer; write one like "/items/0/id"')
        if (index := find(name)) is None:
            raise InvalidCall(
                f"`$from` names {brief(name)}, which is not an earlier step; use the label or "
                "0-based index of a step that comes before this one"
            )
        reference["$from"] = index
        sources.append(index)
        return reference

    def refuse(_: object) -> None:
        raise InvalidCall(
            "`$from` cannot be a `command`, since it would be run; give it as `stdin`"
        )

    if "$from" in arguments:
        raise InvalidCall("`$from` stands for one argument's value, not for all the arguments")
    _replaced(arguments.get("command"), refuse)
    _replaced(arguments, check)
    return sources


def keep_output(batch: Batch, call: Call) -> None:
    """Hold on to the whole of an output, which is about to be clipped."""
    if len(output := call.output) <= min(MAX_CHARS, 2 * MAX_CHARS - batch.held_chars):
        batch.held_chars += len(output)
        call.whole = output.head(len(output)) if isinstance(output, Spool) else str(output)


def filled(batch: Batch, call: Call, *, as_text: bool) -> Arguments:
    """With `as_text`, a whole structured result is given as its JSON text."""
    room = min(MAX_CHARS, 2 * MAX_CHARS - batch.taken_chars)
    left = room
    documents: dict[int, object] = {}

    def value(reference: dict[str, Any]) -> object:
        nonlocal left
        source, pointer = batch.calls[reference["$from"]], reference.get("pointer")
        if source.whole is None:
            raise InvalidCall(f"the output of step {source.index} is too long for `$from`")
        found: object = source.whole
        if pointer is not None or (source.structured_json and not as_text):
            if source.index not in documents:
                documents[source.index] = _document(source)
            found = _part(documents[source.index], pointer or "", source.index)
        left -= len(found if isinstance(found, str) else jsontext.dumps(found))
        if left < 0:
            raise InvalidCall(f"it may take only {room:,} characters by `$from`; use a file")
        return found

    arguments: Arguments = _replaced(call.arguments, value)
    batch.taken_chars += 0 if as_text else room - left
    return arguments


def _replaced(value: Any, replace: Callable[[dict[str, Any]], object]) -> Any:
    if isinstance(value, list):
        return [_replaced(item, replace) for item in value]
    if not isinstance(value, dict):
        return value
    if "$from" in value:
        return replace(value)
    return {key: _replaced(item, replace) for key, item in value.items()}


def _document(source: Call) -> object:
    try:
        return jsontext.loads(source.structured_json or source.whole or "", "it")
    except ToolwaveError:
        raise InvalidCall(
            f"`pointer` needs JSON, but the output of step {source.index} is "
            f"{brief(source.whole)}; leave `pointer` out to take the whole text"
        ) from None


def _part(value: Any, pointer: str, step: int) -> object:
    for token in pointer.split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            missing = f"the pointer {brief(pointer)} finds no {brief(key)}"
            raise InvalidCall(f"{missing} in the output of step {step}; {_contents(value)}")
    return value


def _contents(value: object) -> str:
    if isinstance(value, dict):
        return f"the keys there are {brief(list(value), 200)}"
    if isinstance(value, list):
        return f"the list there has the length {len(value)}"
    return f"the value there is {brief(value)}"
