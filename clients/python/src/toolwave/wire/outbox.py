"""Gathers what one end of a stream has to say into as few messages as possible."""

from collections.abc import Callable

from toolwave.wire.limits import MAX_PAYLOAD_BYTES

_ITEM_BYTES = 1024
"""More than an item takes besides its payload."""


class Outbox[Message]:
    """A stream message costs far more than an item in it, so a whole wave goes as one."""

    def __init__(self, new_message: Callable[[], Message], on_filled: Callable[[], object]) -> None:
        """`on_filled` is called when the outbox stops being empty. It arranges a later `take`."""
        self._new_message = new_message
        self._on_filled = on_filled
        self._messages: list[Message] = []
        self._room_bytes = 0

    @property
    def size_bytes(self) -> int:
        return len(self._messages) * MAX_PAYLOAD_BYTES - self._room_bytes

    def message(self, payload_bytes: int = 0) -> Message:
        """The message to add an item to, given an upper bound on the item's payload."""
        self._room_bytes -= payload_bytes + _ITEM_BYTES
        if self._room_bytes < 0:
            if not self._messages:
                self._on_filled()
            self._messages.append(self._new_message())
            self._room_bytes = MAX_PAYLOAD_BYTES - payload_bytes - _ITEM_BYTES
        return self._messages[-1]

    def take(self) -> list[Message]:
        messages, self._messages, self._room_bytes = self._messages, [], 0
        return messages
