"""Reads the JSON events of a streamed reply, from bytes that may be split anywhere."""

from typing import Any

import msgspec

from toolwave.wire.limits import MAX_REQUEST_BYTES

_decode = msgspec.json.Decoder(dict).decode


class EventReader:
    """For server-sent events, or for one JSON object a line. What is no object is passed over."""

    def __init__(self, *, lines: bool = False) -> None:
        self._lines = lines
        self._partial = bytearray()
        self._data = bytearray()
        self._in_event = False
        self.damaged = False
        """An event could not be read, so a part of the reply is missing."""

    @property
    def between_events(self) -> bool:
        return not (self._partial or self._in_event)

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        """Raises ValueError once one event has grown past 64 MiB."""
        if len(self._partial) + len(self._data) > MAX_REQUEST_BYTES:
            raise ValueError("an event is larger than 64 MiB")
        *whole, rest = chunk.split(b"\n")
        if whole and self._partial:
            whole[0] = bytes(self._partial) + whole[0]
            self._partial.clear()
        self._partial += rest
        events: list[dict[str, Any]] = []
        for line in whole:
            if self._lines:
                self._add(events, line)
            elif line in (b"", b"\r"):
                if self._data:
                    self._add(events, self._data)
                self._data, self._in_event = bytearray(), False
            elif not line.startswith(b":"):
                self._in_event = True
                if line.startswith(b"data:"):
                    self._data += line[5:]
        return events

    def _add(self, events: list[dict[str, Any]], data: bytes | bytearray) -> None:
        try:
            events.append(_decode(data))
        except ValueError, RecursionError:
            self.damaged |= data.lstrip().startswith(b"{")
