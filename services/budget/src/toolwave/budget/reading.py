"""What one model call took."""

import math

import msgspec

from toolwave.budget.curve import MAX_TOKENS

_MAX_MS = 10**9


class Reading(msgspec.Struct, omit_defaults=True):
    """None is unknown, which is never the same as zero."""

    input_tokens: int | None = None
    """The whole prompt, cached tokens included."""
    cached_tokens: int | None = None
    output_tokens: int | None = None
    ttft_ms: float | None = None
    prefill_ms: float | None = None
    """The backend's own time, which leaves out queueing."""
    total_ms: float = 0
    model: str = ""
    error: str = ""

    @property
    def wait_ms(self) -> float | None:
        return self.prefill_ms if self.ttft_ms is None else self.ttft_ms

    @property
    def read_ms(self) -> float | None:
        return self.prefill_ms or self.ttft_ms

    def fault(self) -> str | None:
        """Why these numbers cannot be true."""
        for name in ("input_tokens", "cached_tokens", "output_tokens"):
            if (value := getattr(self, name)) is not None and tokens(value) is None:
                return f"{name} is {value}"
        for name in ("ttft_ms", "prefill_ms", "total_ms"):
            if (value := getattr(self, name)) is not None and millis(value) is None:
                return f"{name} is {value}"
        if self.input_tokens is not None and (self.cached_tokens or 0) > self.input_tokens:
            return "cached_tokens is more than input_tokens, which must include them"
        return None


def tokens(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= MAX_TOKENS else None


def millis(value: object, scale: float = 1) -> float | None:
    if isinstance(value, int | float) and 0 <= value <= _MAX_MS / scale and math.isfinite(value):
        return value * scale
    return None
