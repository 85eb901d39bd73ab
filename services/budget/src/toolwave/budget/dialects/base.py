"""What the budget service must know of a model API."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from toolwave.budget.conversation import Conversation, Item, Json, Result
from toolwave.budget.reading import Reading
from toolwave.common import jsontext
from toolwave.wire.errors import Reason, ToolwaveError

_HALF = rb"\\u[dD][%s][0-9a-fA-F]{2}"
_ESCAPE = re.compile(
    rb"(\\\\|%s%s)|%s" % (_HALF % b"89abAB", _HALF % b"c-fC-F", _HALF % b"89a-fA-F")
)
"""An escaped backslash or a whole surrogate pair, or else half of one."""
_MEDIA = {"image", "image_url", "input_image", "document", "file", "input_file", "input_audio"}
REASONING = {"thinking", "redacted_thinking", "reasoning"}


class Dialect(ABC):
    provider: str
    stream_type = "text/event-stream"

    def read(self, body: bytes) -> Conversation:
        try:
            document = jsontext.loads(body, "the request")
        except ToolwaveError:  # JavaScript agents leave half an emoji where they clip a text.
            whole = _ESCAPE.sub(lambda found: found[1] or rb"\ufffd", body)
            document = jsontext.loads(whole, "the request")
        if not isinstance(document, dict):
            raise unreadable("it is not a JSON object")
        return self.conversation(document)

    @abstractmethod
    def conversation(self, document: Json) -> Conversation: ...

    @abstractmethod
    def note(self, event: Json, reading: Reading) -> bool | None:
        """Take the numbers from an event or a whole reply. Return whether it holds a token, or
        None if it is a keep-alive or foreign to this API."""

    @abstractmethod
    def ends(self, event: Json) -> bool:
        """Whether the model has finished, by this event."""

    @abstractmethod
    def heartbeat(self, latest: Json | None, from_sdk: bool) -> bytes:
        """An event that says nothing. `latest` is the backend's last, if it has sent any."""

    @abstractmethod
    def error_event(self, error: Json) -> bytes: ...


def unreadable(why: str) -> ToolwaveError:
    problem = (
        f"the request is not one for this path's API: {why}; send the body as the model gets it"
    )
    return ToolwaveError(Reason.UNKNOWN_FORMAT, problem)


def listed(document: Json, key: str) -> list[Json]:
    value = document.get(key)
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise unreadable(f"its `{key}` is not a list of objects")
    return value


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else jsontext.dumps(value)


def read_content(item: Item, content: object, take: Callable[[str], None]) -> None:
    """Give a string, or each text of a list of parts, to `take`."""
    if not isinstance(content, list):
        take(text(content))
    for part in objects(content):
        kind = str(part.get("type"))
        if isinstance(said := part.get("text"), str) and kind not in REASONING:
            take(said)
        elif kind in _MEDIA:
            item.images += 1
        elif kind not in REASONING:
            item.count(text(without_marker(part)))


def read_result(item: Item, call_id: object, content: object, editable: bool = True) -> None:
    texts: list[str] = []
    images = item.images
    read_content(item, content, texts.append)
    item.count(whole := "".join(texts))
    item.results.append(Result(text(call_id), whole, item.images - images, editable))


def read_tools(document: Json) -> list[tuple[str, bytes]]:
    return [
        (text(tool.get("name") or at(tool, "function", "name")), encode(without_marker(tool)))
        for tool in objects(document.get("tools"))
        if not tool.get("defer_loading")
    ]


def without_marker(part: Json) -> Json:
    return {key: value for key, value in part.items() if key != "cache_control"}


encode = msgspec.json.Encoder().encode


def sse(event: Json, named: bool = True) -> bytes:
    name = f"event: {event['type']}\n".encode() if named else b""
    return name + b"data: " + encode(event) + b"\n\n"
