"""The edits that compaction makes, in each API's own shapes. None changes what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from toolwave.budget.conversation import Json
from toolwave.budget.dialects import Dialect
from toolwave.budget.dialects.base import REASONING, at, objects, text
from toolwave.budget.dialects.chat import Chat
from toolwave.budget.dialects.messages import Messages
from toolwave.budget.dialects.responses import Responses


class Editor(ABC):
    key = "messages"
    """Where a request holds its history."""

    def message(self, role: str, said: str) -> Json:
        return {"role": role, "content": said}

    def own_words(self, message: Json) -> Json:
        """A user's message without any results that it carries."""
        return message

    @abstractmethod
    def stubbed(self, message: Json, stubs: Mapping[str, str]) -> Json:
        """With the results that have these ids replaced."""

    @abstractmethod
    def without_thinking(self, message: Json) -> Json | None: ...

    @abstractmethod
    def _limit(self, request: Json, max_tokens: int) -> None:
        """Have it answer in free text of at most this length."""

    def extended(
        self, document: Json, more: list[Json], max_tokens: int, *, forbid_tools: bool = False
    ) -> Json:
        """The same request with `more` appended. Whatever goes into a prompt stays as it is,
        tools included, or the backend's cache would be of no use."""
        request = {**document, self.key: [*document[self.key], *more], "stream": True}
        choice = request.get("tool_choice")
        if choice not in ("auto", "none") and at(choice, "type") not in ("auto", "none"):
            request.pop("tool_choice", None)
        declared = (at(item, "type") == "additional_tools" for item in request[self.key])
        if forbid_tools and (request.get("tools") or any(declared)):
            request["tool_choice"] = {"type": "none"} if isinstance(self, _Messages) else "none"
        self._limit(request, max_tokens)
        return request

    def fresh(self, document: Json, prompt: str, max_tokens: int) -> Json:
        """A request to the same model that shares nothing else."""
        kept = {
            k: document[k] for k in ("model", "store", "max_completion_tokens") if k in document
        }
        return self.extended(kept | {self.key: []}, [self.message("user", prompt)], max_tokens)


class _Chat(Editor):
    def stubbed(self, message: Json, stubs: Mapping[str, str]) -> Json:
        return message | {"content": stubs[text(message.get("tool_call_id"))]}

    def without_thinking(self, message: Json) -> Json | None:
        return _without(
            message, "reasoning_content", "reasoning", "reasoning_details", "thinking_blocks"
        )

    def _limit(self, request: Json, max_tokens: int) -> None:
        for key in ("response_format", "stop", "n", "grammar", "json_schema", "prediction"):
            request.pop(key, None)
        request["stream_options"] = {"include_usage": True}
        key = "max_completion_tokens" if "max_completion_tokens" in request else "max_tokens"
        # OpenAI's reasoning models refuse `max_tokens`.
        request["max_completion_tokens" if "reasoning_effort" in request else key] = max_tokens


class _Messages(Editor):
    def own_words(self, message: Json) -> Json:
        if not isinstance(blocks := message.get("content"), list):
            return message
        return message | {"content": [b for b in blocks if at(b, "type") != "tool_result"]}

    def stubbed(self, message: Json, stubs: Mapping[str, str]) -> Json:
        def stub(block: Json) -> Json:
            call_id = text(block.get("tool_use_id"))
            replaced = block.get("type") == "tool_result" and call_id in stubs
            return block | {"content": stubs[call_id]} if replaced else block

        return message | {"content": [stub(block) for block in objects(message["content"])]}

    def without_thinking(self, message: Json) -> Json | None:
        blocks = [b for b in objects(message.get("content")) if b.get("type") not in REASONING]
        return message | {"content": blocks} if blocks else message

    def _limit(self, request: Json, max_tokens: int) -> None:
        for key in ("stop_sequences", "output_format"):
            request.pop(key, None)
        if isinstance(config := request.get("output_config"), dict):
            request["output_config"] = _without(config, "format")
        thinking = at(request, "thinking", "budget_tokens")
        request["max_tokens"] = max_tokens + (thinking if isinstance(thinking, int) else 0)


class _Responses(Editor):
    key = "input"

    def message(self, role: str, said: str) -> Json:
        part: Json = {"type": "input_text", "text": said}
        if role == "assistant":
            part = {"type": "output_text", "text": said, "annotations": []}
        return {"type": "message", "role": role, "content": [part]}

    def stubbed(self, message: Json, stubs: Mapping[str, str]) -> Json:
        return message | {"output": stubs[text(message.get("call_id"))]}

    def without_thinking(self, message: Json) -> Json | None:
        # OpenAI refuses an item that keeps its id and has lost its reasoning.
        return None if message.get("type") == "reasoning" else _without(message, "id")

    def _limit(self, request: Json, max_tokens: int) -> None:
        request.pop("background", None)
        if isinstance(config := request.get("text"), dict):
            request["text"] = _without(config, "format")
        request["max_output_tokens"] = max_tokens


def _without(value: Json, *keys: str) -> Json:
    return {key: each for key, each in value.items() if key not in keys}


_EDITORS: dict[type, Editor] = {Chat: _Chat(), Messages: _Messages(), Responses: _Responses()}


def editor_for(dialect: Dialect | None, document: Json) -> Editor | None:
    """None if the history is not all in the request, or the API is not one that can be edited."""
    editor = _EDITORS.get(type(dialect))
    elsewhere = document.get("previous_response_id") or document.get("conversation")
    return (
        editor if editor and isinstance(document.get(editor.key), list) and not elsewhere else None
    )
