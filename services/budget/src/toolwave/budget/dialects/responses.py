"""OpenAI Responses."""

from toolwave.budget.conversation import Conversation, Item, Json
from toolwave.budget.dialects.base import (
    Dialect,
    at,
    listed,
    objects,
    read_result,
    read_tools,
    sse,
    text,
)
from toolwave.budget.dialects.chat import read_message
from toolwave.budget.reading import Reading, tokens

_MORE_TOOLS = "additional_tools"


class Responses(Dialect):
    provider = "openai"

    def conversation(self, document: Json) -> Conversation:
        given = document.get("input")
        entries = listed(document, "input") if isinstance(given, list) else [{"content": given}]
        system, streams = text(document.get("instructions")), bool(document.get("stream"))
        items = [_read_item(entry) for entry in entries]
        conversation = Conversation(document, streams, system, read_tools(document), items)
        opening = conversation.opening
        for index, entry in enumerate(entries):
            # Codex declares the tools of OpenAI's own models in the history, and each change too.
            if entry.get("type") != _MORE_TOOLS:
                continue
            if index < opening:
                conversation.tools += read_tools(entry)
            else:
                items[index].count(text(entry.get("tools")))
        return conversation

    def note(self, event: Json, reading: Reading) -> bool | None:
        kind = str(event.get("type"))
        response = event.get("response", event)
        if usage := at(response, "usage"):
            reading.output_tokens = tokens(at(usage, "output_tokens"))
            # The provider's own tools make it read the prompt again, and count it again.
            if not any(map(_is_hosted_call, objects(response.get("output")))):
                reading.input_tokens = tokens(at(usage, "input_tokens"))
                reading.cached_tokens = tokens(at(usage, "input_tokens_details", "cached_tokens"))
        if kind == "response.failed":
            reading.error = "backend_error"
        if kind == "response.output_item.added":
            # A reasoning item opens when thinking starts, though its text may never be shown.
            return bool(at(event, "item", "type") != "message")
        if kind.startswith("response.") or "output" in event:
            return kind.endswith(".delta") and bool(event.get("delta"))
        return None

    def ends(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def heartbeat(self, latest: Json | None, from_sdk: bool) -> bytes:
        # OpenAI's SDKs refuse any event before `response.created`, and their timers count bytes.
        return b": keep-alive\n\n" if from_sdk and latest is None else sse({"type": "keepalive"})

    def error_event(self, error: Json) -> bytes:
        flat = {"code": text(error.get("code") or error.get("type")), "message": error["message"]}
        said = {"type": "error", **flat, "param": None, "sequence_number": 0, "error": error}
        # The SDKs raise the first. Codex reads only the second, and would report a lost stream.
        response = {"id": "", "object": "response", "status": "failed", "output": [], "error": flat}
        failed = {"type": "response.failed", "sequence_number": 1, "response": response}
        return sse(said) + sse(failed)


def _is_hosted_call(entry: Json) -> bool:
    return str(entry.get("type")).endswith("_call") and "call_id" not in entry


def _read_item(entry: Json) -> Item:
    kind = str(entry.get("type") or "message")
    if kind == "message":
        return read_message(entry)
    if kind == _MORE_TOOLS:
        return Item("system")
    call_id = text(entry.get("call_id"))
    if kind.endswith("_output"):
        item = Item("tool")
        editable = kind in ("function_call_output", "custom_tool_call_output")
        read_result(item, call_id, entry.get("output"), editable)
        return item
    item = Item("assistant", only_reasoning=kind == "reasoning")
    if call_id:
        arguments = entry.get("arguments") or entry.get("input") or entry.get("action")
        item.call(call_id, text(entry.get("name")), text(arguments))
    return item
