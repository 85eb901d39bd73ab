"""Which HTTP requests are calls to a model, and whose they are."""

import hashlib
from collections.abc import Mapping

MODEL_PATHS = ("/chat/completions", "/responses", "/messages", "/api/chat", "/api/generate")
REFUSED_AS_MALFORMED = (400, 422)
"""If a compacted request gets one of these, the original is sent in its place."""
_ASIDES = ("/messages/count_tokens", "/responses/input_tokens", "/responses/compact")
_CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")


def model_path(path: str) -> str | None:
    """The one of `MODEL_PATHS` that `path` ends in, or is an aside of."""
    path = path.rpartition("/")[0] if is_aside(path) else path
    return next((known for known in MODEL_PATHS if path.rstrip("/").endswith(known)), None)


def is_aside(path: str) -> bool:
    """Such a request holds the conversation, so it needs the same rewrite, but it is no turn."""
    return path.endswith(_ASIDES)


def credential_digest(headers: Mapping[str, str]) -> str:
    """`headers` must ignore case."""
    keys = "\n".join(headers.get(name, "") for name in _CREDENTIALS)
    return hashlib.sha256(keys.encode(errors="replace")).hexdigest()
