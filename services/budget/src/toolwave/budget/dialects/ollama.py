"""Ollama's own `/api/chat` and `/api/generate`."""

from datetime import UTC, datetime

from toolwave.budget.conversation import Conversation, Json
from toolwave.budget.dialects.base import Dialect, encode, listed, read_tools, text
from toolwave.budget.dialects.chat import has_token, read_message
from toolwave.budget.reading import Reading, millis, tokens


class Ollama(Dialect):
    provider = "ollama"
    stream_type = "application/x-ndjson"

    def conversation(self, document: Json) -> Conversation:
        prompt = {"content": document.get("prompt"), "images": document.get("images")}
        messages = listed(document, "messages") if "messages" in document else [prompt]
        items = [read_message(message) for message in messages]
        streams, system = document.get("stream") is not False, text(document.get("system"))
        return Conversation(document, streams, system, read_tools(document), items)

    def note(self, event: Json, reading: Reading) -> bool | None:
        if "done" not in event:
            return None
        if event["done"]:
            reading.input_tokens = tokens(event.get("prompt_eval_count"))
            reading.cached_tokens = tokens(event.get("prompt_eval_cached_count"))
            reading.output_tokens = tokens(event.get("eval_count"))
            reading.prefill_ms = millis(event.get("prompt_eval_duration"), 1e-6)
        return bool(event.get("response")) or has_token(event.get("message", event))

    def ends(self, event: Json) -> bool:
        return bool(event.get("done"))

    def heartbeat(self, latest: Json | None, from_sdk: bool) -> bytes:
        nothing = {"message": {"role": "assistant", "content": ""}, "response": "", "done": False}
        stamp = {"model": (latest or {}).get("model", ""), "created_at": datetime.now(UTC)}
        return encode(stamp | nothing) + b"\n"

    def error_event(self, error: Json) -> bytes:
        return encode({"error": error["message"]}) + b"\n"
