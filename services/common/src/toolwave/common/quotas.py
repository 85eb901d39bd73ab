"""How much each principal has open."""

from collections import defaultdict
from dataclasses import dataclass

from toolwave.common.settings import Settings
from toolwave.wire.errors import Reason, ToolwaveError


@dataclass(slots=True)
class Quota:
    settings: Settings
    streams: int = 0
    batches: int = 0
    size_bytes: int = 0
    refused: int = 0

    def take_stream(self) -> None:
        if self.streams >= self.settings.max_streams:
            raise self._refusal(f"{self.streams:,} open streams", "max_streams")
        self.streams += 1

    def take_batch(self, size_bytes: int) -> None:
        if self.batches >= self.settings.max_batches:
            raise self._refusal(f"{self.batches:,} open batches", "max_batches")
        self.take_bytes(size_bytes)
        self.batches += 1

    def take_bytes(self, size_bytes: int) -> None:
        if self.size_bytes + size_bytes > self.settings.max_bytes:
            raise self._refusal(f"{self.size_bytes + size_bytes:,} bytes under way", "max_bytes")
        self.size_bytes += size_bytes

    def give_batch(self, size_bytes: int) -> None:
        self.batches -= 1
        self.size_bytes -= size_bytes

    def _refusal(self, what: str, setting: str) -> ToolwaveError:
        self.refused += 1
        problem = f"this caller has {what}; try again when some have ended, or raise {setting}"
        return ToolwaveError(Reason.OVERLOADED, problem)


def quotas(settings: Settings) -> dict[str, Quota]:
    return defaultdict(lambda: Quota(settings))
