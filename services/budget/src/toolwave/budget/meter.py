"""Follows a reply as its bytes go by, and takes its reading."""

import contextlib
import logging

import msgspec

from toolwave.budget.conversation import Json
from toolwave.budget.dialects import Dialect
from toolwave.budget.dialects.base import at
from toolwave.budget.reading import Reading
from toolwave.common.formats import turn_of
from toolwave.common.formats.events import EventReader
from toolwave.common.formats.streams import assemble
from toolwave.common.formats.turn import Turn
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.limits import MAX_REQUEST_BYTES

log = logging.getLogger("toolwave")

UNREADABLE = "unreadable_reply"


class Meter:
    """No method raises, whatever the backend sends."""

    def __init__(
        self, dialect: Dialect, status: int, content_type: str, *, keep: bool = False
    ) -> None:
        """`keep` is needed for `turn`."""
        self._kept: list[Json] | None = [] if keep else None
        self.streamed = status == 200 and content_type.startswith(dialect.stream_type)
        self.reading = Reading(error="" if status == 200 else str(status or "no_reply"))
        self.latest: Json | None = None
        self.latest_ms = 0.0
        """When the last event came that was no keep-alive."""
        self.saw_end = False
        self._dialect = dialect
        self._events = EventReader(lines="json" in dialect.stream_type)
        self._body = bytearray()
        self._lost = False

    @property
    def between_events(self) -> bool:
        return self._events.between_events and not self._lost

    def feed(self, chunk: bytes, at_ms: float) -> None:
        if self._lost:
            self.latest_ms = at_ms
        elif not self.streamed:
            self._body += chunk if len(self._body) < MAX_REQUEST_BYTES else b""
        else:
            try:
                for event in self._events.feed(chunk):
                    if self._note(event, at_ms) and self.reading.ttft_ms is None:
                        self.reading.ttft_ms = at_ms
            except Exception as error:
                log.warning("a reply could not be measured (%s)", type(error).__name__)
                self._lost = True

    def finish(self, total_ms: float) -> Reading:
        reading = self.reading
        if self._body and not reading.error:
            with contextlib.suppress(Exception):  # It then counts as unreadable.
                self._note(msgspec.json.decode(self._body, type=dict), total_ms)
        if self.latest is None or self._lost:
            reading.error = reading.error or UNREADABLE
        if not reading.input_tokens or reading.fault():
            reading.input_tokens = reading.cached_tokens = None
        reading.total_ms = total_ms
        return reading

    def turn(self) -> Turn | None:
        """What the model said, once the reply has ended. None if that cannot be read."""
        with contextlib.suppress(Exception):
            if self._kept:
                return turn_of(assemble(self._kept) if self.streamed else self._kept[0])
        return None

    def _note(self, event: Json, at_ms: float) -> bool:
        if event.get("error"):
            self.reading.error = "backend_error"
        has_token = self._dialect.note(event, self.reading)
        if has_token is not None:
            self.latest, self.latest_ms = event, at_ms
            self.saw_end = self.saw_end or self._dialect.ends(event)
            if self._kept is not None:
                self._kept.append(event)
            if not self.reading.model:
                names = (at(event, *path, "model") for path in ((), ("message",), ("response",)))
                self.reading.model = next((n[:200] for n in names if isinstance(n, str)), "")
        return bool(has_token)


def replayed(dialect: Dialect, reply: pb.RawReply, *, keep: bool = False) -> Meter:
    meter = Meter(dialect, reply.status, reply.content_type, keep=keep)
    for chunk in reply.chunks:
        meter.feed(chunk.data, chunk.at_ms)
    meter.finish(reply.total_ms)
    return meter
