"""The providers' message formats: reading a model's turn, and writing the answer to it."""

from collections.abc import Callable
from typing import Any

from toolwave.common import jsontext
from toolwave.common.formats.anthropic import AnthropicTurn
from toolwave.common.formats.openai_chat import ChatTurn
from toolwave.common.formats.openai_responses import ResponsesTurn
from toolwave.common.formats.turn import Json, Turn, unknown_format

TOOL_SCHEMAS: dict[str, Callable[[str, str, Json], Json]] = {
    "openai": ChatTurn.tool_schema,
    "openai-responses": ResponsesTurn.tool_schema,
    "anthropic": AnthropicTurn.tool_schema,
}


def read_turn(text: str) -> Turn:
    return turn_of(jsontext.loads(text, "the turn"))


def turn_of(document: Any) -> Turn:
    """Read an assistant message or a whole response, in whichever format it is."""
    match document:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            return ChatTurn(message, choice.get("finish_reason"))
        case {"role": "assistant", "tool_calls": [_, *_]}:
            return ChatTurn(document)
        case {"output": list(items)}:
            return ResponsesTurn(items, document.get("status"))
        case [] | [{"type": str()}, *_]:
            return ResponsesTurn(document)
        case {"type": "function_call"} | {"type": "message", "status": str()}:
            return ResponsesTurn([document])
        case {"role": "assistant", "content": list()}:
            return AnthropicTurn(document)
        case {"role": "assistant"}:
            return ChatTurn(document)
        case {"choices": [{"delta": _}, *_]}:
            raise unknown_format("it is one chunk of a stream")
        case {"error": error} if error:
            raise unknown_format(f"it is the provider's error, {jsontext.brief(error, 300)}")
    raise unknown_format(f"it starts {jsontext.brief(document)}")
