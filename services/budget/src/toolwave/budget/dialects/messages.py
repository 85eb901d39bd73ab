"""Anthropic Messages."""

from toolwave.budget.conversation import Conversation, Item, Json
from toolwave.budget.dialects.base import (
    Dialect,
    at,
    listed,
    objects,
    read_content,
    read_result,
    read_tools,
    sse,
    text,
)
from toolwave.budget.dialects.chat import ROLES
from toolwave.budget.reading import Reading, tokens


class Messages(Dialect):
    provider = "anthropic"

    def conversation(self, document: Json) -> Conversation:
        lines: list[str] = []
        read_content(Item("system"), document.get("system"), lines.append)
        items = [_read_message(message) for message in listed(document, "messages")]
        streams = bool(document.get("stream"))
        return Conversation(document, streams, "\n".join(lines), read_tools(document), items)

    def note(self, event: Json, reading: Reading) -> bool | None:
        if isinstance(usage := at(event.get("message", event), "usage"), dict):
            _note_usage(usage, reading)
        match event.get("type"):
            case "content_block_delta":
                delta = event.get("delta")
                return any(at(delta, key) for key in ("text", "thinking", "partial_json"))
            case "content_block_start":
                block = event.get("content_block")
                return at(block, "type") != "text" or bool(at(block, "text"))
            case "message" | "message_start" | "message_delta" | "message_stop":
                return False
        return None

    def ends(self, event: Json) -> bool:
        return event.get("type") == "message_stop"

    def heartbeat(self, latest: Json | None, from_sdk: bool) -> bytes:
        return sse({"type": "ping"})

    def error_event(self, error: Json) -> bytes:
        return sse({"type": "error", "error": error})


def _note_usage(usage: Json, reading: Reading) -> None:
    """Later counts replace earlier ones, and may leave some out."""
    reading.output_tokens = tokens(usage.get("output_tokens"))
    hosted = usage.get("server_tool_use")
    # The provider's own tools make it read the prompt again, and count it again.
    if (isinstance(hosted, dict) and any(hosted.values())) or usage.get("iterations"):
        passes = [
            each for each in objects(usage.get("iterations")) if each.get("type") == "message"
        ]
        usage = passes[0] if passes else {}
    fresh = tokens(usage.get("input_tokens"))
    cached = tokens(usage.get("cache_read_input_tokens"))
    written = tokens(usage.get("cache_creation_input_tokens")) or 0
    if fresh is not None and (cached is not None or not reading.input_tokens):
        reading.input_tokens, reading.cached_tokens = fresh + written + (cached or 0), cached


def _read_message(message: Json) -> Item:
    item = Item(ROLES.get(str(message.get("role")), "user"))
    content = message.get("content")
    item.is_empty = not content
    if isinstance(content, list):
        blocks, content = objects(content), []
        for block in blocks:
            if block.get("type") == "tool_use":
                item.call(text(block.get("id")), text(block.get("name")), text(block.get("input")))
            elif block.get("type") == "tool_result":
                read_result(item, block.get("tool_use_id"), block.get("content"))
            else:
                content.append(block)
    read_content(item, content, item.say)
    if item.results and not item.said:
        item.role = "tool"
    return item
