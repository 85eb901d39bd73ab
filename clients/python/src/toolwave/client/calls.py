"""What the caller's own code sees of a running batch."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Context[T]:
    """Given to a tool that has a parameter of this type. The model and the server never see it."""

    value: T
    """What was passed as `context=`."""
    call_id: str
    session: str
    cancelled: bool = False
    """Set on a time-out or cancel. A thread cannot be stopped, so a long sync tool should look."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that waits for approval."""

    id: str
    tool: str
    arguments: dict[str, Any]
    read_only: bool


Approve = Callable[[ToolCall], bool | str | Awaitable[bool | str]]
"""Returns True to run the call, and False or a reason for the model to deny it."""


class CancelToken:
    """Cancels the batches that it was given to, which still answer every call."""

    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.RLock()
        self._listeners: list[Callable[[], object]] = []

    def cancel(self) -> None:
        """Safe from any thread, and from a signal handler."""
        with self._lock:
            self.cancelled = True
            for listener in self._listeners:
                listener()

    @contextlib.contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        """Within the block, `listener` is called on a cancel, or at once if there has been one."""
        with self._lock:
            self._listeners.append(listener)
            if self.cancelled:
                listener()
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)
