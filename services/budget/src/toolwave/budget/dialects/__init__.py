"""The model APIs, by path."""

from toolwave.budget.dialects.base import Dialect
from toolwave.budget.dialects.chat import Chat
from toolwave.budget.dialects.messages import Messages
from toolwave.budget.dialects.ollama import Ollama
from toolwave.budget.dialects.responses import Responses
from toolwave.wire.model_http import model_path

_BY_PATH: dict[str | None, Dialect] = {
    "/chat/completions": Chat(),
    "/responses": Responses(),
    "/messages": Messages(),
    "/api/chat": Ollama(),
    "/api/generate": Ollama(),
}


def dialect_for(path: str) -> Dialect | None:
    return _BY_PATH.get(model_path(path))


__all__ = ["Dialect", "dialect_for"]
