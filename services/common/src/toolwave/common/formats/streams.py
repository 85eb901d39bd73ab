"""Puts a streamed reply back together, and tells of each call as soon as it is complete."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from toolwave.common import jsontext
from toolwave.common.formats.arguments import read_arguments
from toolwave.common.formats.turn import Json, ToolCall, unknown_format

_CHAT_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")
_BLOCK_TEXTS = {"text": "text", "thinking": "thinking", "partial_json": "input"}
_CHEAP_TO_PARSE_CHARS = 1000


def assemble(events: Iterable[Json]) -> Json:
    assembler = Assembler()
    for event in events:
        assembler.feed(event)
    return assembler.response()


class Assembler:
    """For any of the three formats. Its methods raise ToolwaveError if the stream is in none."""

    def __init__(self) -> None:
        self._stream: _Stream | None = None
        self._error: object = None
        self._taken = 0

    def feed(self, event: Json) -> None:
        kind = str(event.get("type"))
        if kind == "error" or event.get("error"):
            self._error = event.get("error") or event
        elif self._stream is None:
            if kind.startswith(("message_", "content_block_")):
                self._stream = _Anthropic()
            elif kind.startswith("response."):
                self._stream = _Responses()
            elif "choices" in event:
                self._stream = _Chat()
        try:
            if self._stream:
                self._stream.feed(event)
        except AttributeError, KeyError, TypeError:
            raise unknown_format(f"its stream has the event {jsontext.brief(event)}") from None

    def take_calls(self) -> list[ToolCall]:
        """The calls that are now complete, as all before them are. `response` may differ."""
        calls = []
        while self._stream and (call := self._stream.complete_call(self._taken)):
            calls.append(call)
            self._taken += 1
        return calls

    def response(self, *, broken: bool = False) -> Json:
        """The whole response. It was cut off if the stream lacks its end, or is `broken`."""
        if self._stream is not None:
            return self._stream.response(broken or self._error is not None)
        if self._error is not None:
            raise unknown_format(f"it is the provider's error, {jsontext.brief(self._error, 300)}")
        raise unknown_format("its stream has no event of a reply")


class _Stream(ABC):
    @abstractmethod
    def feed(self, event: Json) -> None: ...
    @abstractmethod
    def complete_call(self, place: int) -> ToolCall | None: ...
    @abstractmethod
    def response(self, broken: bool) -> Json: ...


def _sound_call(call_id: object, name: object, raw: object) -> ToolCall | None:
    arguments, text, problem = read_arguments(raw)
    if problem or not isinstance(name, str) or not name:
        return None
    return ToolCall(call_id if isinstance(call_id, str) else "", name, arguments, text)


def _malformed() -> ToolCall:
    return ToolCall("", "", {}, None, "it is malformed")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


class _ChatCall:
    def __init__(self) -> None:
        self.entry: Json = {"id": None, "type": "function"}
        self.name = ""
        self.parts: list[str] = []
        self.chars = self.tried_chars = 0
        self.closed = False
        """Its arguments so far end as an object does."""

    def is_whole(self) -> bool:
        return self.chars <= _CHEAP_TO_PARSE_CHARS and not read_arguments("".join(self.parts))[2]


class _Chat(_Stream):
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._details: list[object] = []
        self._calls: list[_ChatCall] = []
        self._by_index: dict[Any, _ChatCall] = {}
        self._by_id: dict[Any, _ChatCall] = {}
        self._latest: _ChatCall | None = None
        self._finish_reason = None

    def feed(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            delta = choice.get("delta") or {}
            for key in _CHAT_TEXTS:
                if isinstance(delta.get(key), str):
                    self._texts[key].append(delta[key])
            self._details += delta.get("reasoning_details") or ()
            for piece in delta.get("tool_calls") or ():
                self._add_piece(piece)

    def _add_piece(self, piece: Json) -> None:
        function = piece.get("function") or {}
        text = function.get("arguments") or ""
        text = text if isinstance(text, str) else jsontext.dumps(text)
        call = self._latest = self._call_of(piece, bool(function.get("name") and text))
        # Unknown keys stay: Gemini keeps a signature there, which it wants back.
        call.entry |= {k: v for k, v in piece.items() if v and k not in ("index", "function")}
        call.name = call.name or _text(function.get("name") or "")
        call.parts.append(text)
        call.chars += len(text)
        call.closed = text.rstrip().endswith("}") or (call.closed and not text.strip())

    def _call_of(self, piece: Json, named: bool) -> _ChatCall:
        """Some servers give every call index 0, or none, so a new id opens a call."""
        index, call_id = piece.get("index"), piece.get("id")
        call = self._latest if index is None else self._by_index.get(index)
        if call and call_id and call.entry["id"] not in (None, call_id):
            known = self._by_id.get((index, call_id))
            call = None if known is None or (named and known.closed) else known
        elif call and named and call.closed and call.is_whole():
            call = None
        if call is None:
            self._calls.append(call := _ChatCall())
        self._by_index[index] = call
        if call_id:
            self._by_id[index, call_id] = call
        return call

    def complete_call(self, place: int) -> ToolCall | None:
        if place >= len(self._calls) or not (call := self._calls[place]).closed:
            return None
        # Code is full of braces, and parsing long arguments at each would take quadratic time.
        if call.chars > _CHEAP_TO_PARSE_CHARS:
            if call is self._latest or call.chars < 2 * call.tried_chars:
                return None
            call.tried_chars = call.chars
        call.parts = ["".join(call.parts)]
        return _sound_call(call.entry["id"], call.name, call.parts[0])

    def response(self, broken: bool) -> Json:
        message: Json = {"role": "assistant", "content": None}
        message |= {key: "".join(parts) for key, parts in self._texts.items()}
        if self._details:
            message["reasoning_details"] = self._details
        if self._calls:
            message["tool_calls"] = [
                call.entry | {"function": {"name": call.name, "arguments": "".join(call.parts)}}
                for call in self._calls
            ]
        reason = None if broken else self._finish_reason
        return {"choices": [{"message": message, "finish_reason": reason or "length"}]}


class _Anthropic(_Stream):
    def __init__(self) -> None:
        self._blocks: dict[Any, Json] = {}
        self._parts: dict[Any, dict[str, list[str]]] = {}
        """The pieces of the blocks that are still open."""
        self._uses: list[Any] = []
        self._stop_reason = None

    def feed(self, event: Json) -> None:
        kind, index, delta = event.get("type"), event.get("index"), event.get("delta") or {}
        self._stop_reason = delta.get("stop_reason") or self._stop_reason
        if kind == "content_block_start":
            if index in self._blocks:
                raise KeyError
            self._blocks[index], self._parts[index] = (
                {**event["content_block"]},
                defaultdict(list),
            )
            if self._blocks[index].get("type") == "tool_use":
                self._uses.append(index)
        elif kind == "content_block_stop" and index in self._parts:
            self._close(index)
        elif kind == "content_block_delta":
            block = self._blocks[index]
            if "signature" in delta:
                block["signature"] = delta["signature"]
            if "citation" in delta:
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            for key in delta.keys() & _BLOCK_TEXTS.keys():
                self._parts[index][_BLOCK_TEXTS[key]].append(_text(delta[key]))

    def _close(self, index: object) -> None:
        block = self._blocks[index]
        for key, parts in self._parts.pop(index).items():
            start, text = block.get(key), "".join(parts)
            if text:
                block[key] = (start if isinstance(start, str) else "") + text
        if block.get("type") != "tool_use" and isinstance(block.get("input"), str):
            block["input"] = read_arguments(block["input"])[0]  # A tool that the provider runs.

    def complete_call(self, place: int) -> ToolCall | None:
        if place >= len(self._uses) or self._uses[place] in self._parts:
            return None
        block = self._blocks[self._uses[place]]
        return _sound_call(block.get("id"), block.get("name"), block.get("input")) or _malformed()

    def response(self, broken: bool) -> Json:
        for index in list(self._parts):
            self._close(index)
        # The API refuses an empty text, and thinking that was cut off before its signature.
        blocks = [
            block
            for block in self._blocks.values()
            if block.get("text") != "" and not (self._stop_reason is None and _unsigned(block))
        ]
        reason = None if broken else self._stop_reason
        return {"role": "assistant", "content": blocks, "stop_reason": reason}


def _unsigned(block: Json) -> bool:
    return block.get("type") == "thinking" and not block.get("signature")


class _Responses(_Stream):
    def __init__(self) -> None:
        self._items: dict[Any, Json] = {}
        self._done: set[Any] = set()
        self._calls: list[Any] = []
        self._last: Json | None = None
        self._completed = False

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("response.output_item.added", "response.output_item.done"):
            item = event["item"]
            key = event.get("output_index", item.get("call_id") or item.get("id"))
            if key is None or key in self._done:  # It cannot be told from the others.
                if kind.endswith("added"):
                    return
                key = object()
            if key not in self._items and item.get("type") in ("function_call", "custom_tool_call"):
                self._calls.append(key)
            self._items[key] = item
            if kind.endswith("done"):
                self._done.add(key)
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._last = {**event["response"]}
            self._completed = kind == "response.completed"

    def complete_call(self, place: int) -> ToolCall | None:
        if place >= len(self._calls) or self._calls[place] not in self._done:
            return None
        item = self._items[self._calls[place]]
        call = _sound_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        return call or _malformed()

    def response(self, broken: bool) -> Json:
        calls = set(self._calls)
        items = [
            item if key in self._done else item | {"status": "incomplete"}
            for key, item in self._items.items()
            if key in self._done or key in calls
        ]
        if self._last and not self._done:
            items = self._last.get("output") or items
        return {
            "output": items,
            "status": "completed" if self._completed and not broken else "incomplete",
        }
