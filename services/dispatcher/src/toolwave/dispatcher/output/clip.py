"""Fits a batch's outputs into one allowance."""

from collections.abc import Sequence
from dataclasses import dataclass

from toolwave.common.settings import MIN_OUTPUT_CHARS


def fair_share(lengths: Sequence[int], allowance: int) -> int:
    """The most that one output may take, if short ones stay whole and long ones share equally."""
    for taken, length in enumerate(sorted(lengths)):
        share = allowance // (len(lengths) - taken)
        if length > share:
            return max(share, MIN_OUTPUT_CHARS)
        allowance -= length
    return max(lengths, default=0)


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The two ends of an output that is too long to show."""

    head: str
    tail: str
    chars: int
    handle: str | None
    """None if the store failed."""

    def __len__(self) -> int:
        return self.chars

    def clip(self, limit: int) -> str:
        """At most `limit` characters, the marker included."""
        room = limit - len(self._marker(self.chars, limit))
        head = self.head[: room // 2]
        tail = self.tail[len(head) - room :]
        return head + self._marker(self.chars - len(head) - len(tail), len(head)) + tail

    def _marker(self, omitted: int, offset: int) -> str:
        rest = "they could not be kept"
        if self.handle:
            rest = f'read_output {{"handle":"{self.handle}","offset":{offset}}} has them'
        return f"\n[{omitted:,} characters omitted; {rest}]\n"
