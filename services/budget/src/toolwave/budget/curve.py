"""A backend's prefill time as a function of tokens, and the samples that it is fitted to."""

import math
from typing import NamedTuple

import msgspec

# More than any context holds, and still an int32 on the wire.
MAX_TOKENS = 1_000_000_000
# A curve's range is tabled at these powers of two times its depth.
RANGE_DOUBLINGS = range(-8, 11)


class Sample(msgspec.Struct, frozen=True):
    """One request: the time to read `new_tokens` on top of `cached_tokens`."""

    cached_tokens: int
    new_tokens: int
    prefill_ms: float


class Estimate(NamedTuple):
    ms: float
    low_ms: float
    high_ms: float


class Curve(msgspec.Struct, frozen=True):
    """`a + b*new + c*new*(cached + new/2)` milliseconds, with no negative coefficient."""

    a: float
    b: float
    c: float
    samples: int
    depth_tokens: int
    """The deepest sample's cached and new tokens together."""
    caveat: str = ""
    """What the samples lack and what would help; empty when they are enough."""
    low_ratios: tuple[float, ...] = ()
    """The ends of the range over the cold prefill, one for each of `RANGE_DOUBLINGS`."""
    high_ratios: tuple[float, ...] = ()

    def prefill_ms(self, cached: int, new: int) -> float:
        return self.a + new * (self.b + self.c * (cached + new / 2))

    def cold(self, tokens: int) -> Estimate:
        """The time to read `tokens` with no cache."""
        ms = self.prefill_ms(0, tokens)
        place = math.log2(max(tokens, 1) / max(self.depth_tokens, 1)) - RANGE_DOUBLINGS.start
        low, high = _ratio_at(self.low_ratios, place), _ratio_at(self.high_ratios, place)
        return Estimate(ms, ms * low, ms * high)

    def tokens_within(self, cached: int, limit_ms: float) -> int:
        """The most new tokens that take `limit_ms` or less on top of `cached`, or `MAX_TOKENS`."""
        if self.prefill_ms(cached, MAX_TOKENS) <= limit_ms:
            return MAX_TOKENS
        spare_ms = limit_ms - self.a
        if not spare_ms > 0:
            return 0
        slope = self.b + self.c * cached
        # The textbook root divides by c, which is zero or tiny on a flat curve.
        new = int(2 * spare_ms / (slope + math.sqrt(slope * slope + 2 * self.c * spare_ms)))
        # Rounding can leave the root just on the wrong side of a whole number.
        if self.prefill_ms(cached, new + 1) <= limit_ms:
            return new + 1
        return new if self.prefill_ms(cached, new) <= limit_ms else new - 1


def _ratio_at(ratios: tuple[float, ...], place: float) -> float:
    if not ratios:
        return 1.0
    if place >= len(ratios) - 1:
        return ratios[-1]
    index, fraction = divmod(max(place, 0.0), 1)
    return ratios[int(index)] * (1 - fraction) + ratios[int(index) + 1] * fraction
