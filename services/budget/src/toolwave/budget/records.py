"""What is stored. Fields may be added with a default; any other change needs a new format."""

from typing import Literal

import msgspec

from toolwave.budget.conversation import Shape
from toolwave.budget.reading import Reading
from toolwave.common.settings import Route

SESSION_TTL_S = 7 * 24 * 3600
REWRITE_TTL_S = 30 * 24 * 3600
SAMPLE_TTL_S = 90 * 24 * 3600

Cache = Literal["warm", "cold", "truncated", "unknown"]


class Rewrite(msgspec.Struct, omit_defaults=True):
    """A compaction, in terms that hold while the agent reworks its history. Places are marks."""

    summary: str = ""
    through: str = ""
    """The summary replaces all up to the exchange that follows this."""
    pinned: list[str] = []
    """The user's messages in that part which stay."""
    answers: str = ""
    """A digest of what the model said in that part."""
    stubs: dict[str, str] = {}
    results: dict[str, tuple[int, int]] = {}
    """The checksum and length of each tool output that it replaces."""
    thinking_through: str = ""
    basis: str = ""
    """The mark that it is filed under."""
    name: str = ""


class Way(msgspec.Struct):
    """One way to compact. A draft is a summary that has been written already."""

    kind: Literal["stubs", "summary", "draft"]
    tokens_after: int
    tokens_unchanged: int


class Step(msgspec.Struct):
    """One request of a session."""

    tip: str
    """The mark of its whole conversation; empty if the caller sent only numbers."""
    shape: Shape
    model: str
    tokens: int
    tokens_per_byte: float
    counted: bool = False
    grounded: bool = False
    """`tokens` rests on a count by the backend, of this request or an earlier one."""
    ways: list[Way] = []
    rewrite: str = ""
    """The name of the rewrite that it was sent with."""
    output_tokens: int = 0
    wait_ms: float | None = None
    """The wait for the last reply on this context."""
    reusable_tokens: int | None = None
    """What a cache could have held from the request before; None if there was none."""
    difference: str = ""
    """Where it first differs from the request before."""
    doubted: tuple[int, int] | None = None
    """The last count, if it was taken for a truncation, and the estimate at the time."""
    idle_s: float = 0
    pending: bool = True


class Turn(msgspec.Struct):
    time_s: float
    reading: Reading
    cache: Cache
    cause: str


class Session(msgspec.Struct):
    name: str
    route: str
    limits: Route
    time_s: float = 0
    steps: list[Step] = []
    """The last few, since side requests come between a conversation's own."""
    turns: list[Turn] = []
    said: set[str] = set()
    """The warnings that are given once a session."""
    pauses_s: dict[str, list[float]] = {}
    """The last few, while `tools` ran and while the `user` was away."""
    failed_s: float = 0
    failed_tokens: int = 0
    """When a summary last failed, and at what size; 0 after a success."""
    failures: int = 0
    """How many have failed in a row while a request waited."""
    refused_tokens: int = 0
    """The size at which the backend last refused a rewrite."""


class Observation(msgspec.Struct, omit_defaults=True):
    """A sample, and what else its request showed about the model."""

    cached_tokens: int
    new_tokens: int
    prefill_ms: float
    tokens_per_byte: float | None = None
    ms_per_output_token: float | None = None


pack = msgspec.msgpack.Encoder().encode


def unpack[T](data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind)
