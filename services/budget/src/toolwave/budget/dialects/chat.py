"""OpenAI Chat Completions, as OpenAI, llama.cpp, vLLM, SGLang, Ollama and DeepSeek speak it."""

from toolwave.budget.conversation import Conversation, Item, Json, Role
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
from toolwave.budget.reading import Reading, millis, tokens

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TOKEN_FIELDS = (
    *("content", "refusal", "tool_calls", "function_call", "audio"),
    *("reasoning_content", "reasoning", "reasoning_details", "thinking"),
)


class Chat(Dialect):
    provider = "openai"

    def conversation(self, document: Json) -> Conversation:
        items = [read_message(message) for message in listed(document, "messages")]
        return Conversation(document, bool(document.get("stream")), "", read_tools(document), items)

    def note(self, event: Json, reading: Reading) -> bool | None:
        if usage := event.get("usage"):
            reading.input_tokens = tokens(at(usage, "prompt_tokens"))
            reading.output_tokens = tokens(at(usage, "completion_tokens"))
            cached = tokens(at(usage, "prompt_tokens_details", "cached_tokens"))
            deepseeks = tokens(at(usage, "prompt_cache_hit_tokens"))
            reading.cached_tokens = deepseeks if cached is None else cached
        if timings := event.get("timings"):
            reading.prefill_ms = millis(at(timings, "prompt_ms"))
            new, cached = tokens(at(timings, "prompt_n")), tokens(at(timings, "cache_n"))
            # Ollama has no `cache_n`, and its `prompt_n` means something else.
            if new is not None and cached is not None:
                reading.input_tokens, reading.cached_tokens = new + cached, cached
                reading.output_tokens = tokens(at(timings, "predicted_n"))
        if scheduled_ms := millis(at(event, "metrics", "time_to_first_token_ms")):
            reading.prefill_ms = scheduled_ms
        if "choices" not in event and not usage:
            return None
        deltas = [choice.get("delta") for choice in objects(event.get("choices"))]
        return any(has_token(delta) for delta in deltas)

    def ends(self, event: Json) -> bool:
        return any(choice.get("finish_reason") for choice in objects(event.get("choices")))

    def heartbeat(self, latest: Json | None, from_sdk: bool) -> bytes:
        # With an empty `object`, the SDK does not take this chunk's id for the completion's.
        blank = {"id": "", "object": "", "created": 0, "model": ""}
        envelope = {key: (latest or blank).get(key, empty) for key, empty in blank.items()}
        choice = {"index": 0, "delta": {"content": ""}, "finish_reason": None}
        return sse(envelope | {"choices": [choice]}, named=False)

    def error_event(self, error: Json) -> bytes:
        return sse({"error": error}, named=False)


def has_token(delta: object) -> bool:
    return isinstance(delta, dict) and any(map(delta.get, _TOKEN_FIELDS))


def read_message(message: Json) -> Item:
    item = Item(ROLES.get(str(message.get("role")), "user"))
    if item.role == "tool":
        read_result(item, message.get("tool_call_id"), message.get("content"))
    else:
        read_content(item, message.get("content"), item.say)
    for call in objects(message.get("tool_calls")):
        function = call.get("function") or call.get("custom")
        arguments = at(function, "arguments") or at(function, "input")
        item.call(text(call.get("id")), text(at(function, "name")), text(arguments))
    if isinstance(images := message.get("images"), list):
        item.images += len(images)
    return item
