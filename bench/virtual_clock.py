"""An event loop that skips the time it would spend waiting for a timer. Work counts in full."""

import asyncio
import selectors
import time
from typing import Any


class SkippingLoop(asyncio.SelectorEventLoop):
    """It knows of work in its executor, but of no other thread, process or socket."""

    def __init__(self) -> None:
        self._skipped_s, self._in_threads = 0.0, set()
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout: float | None = None) -> Any:
                if timeout is None or loop._in_threads:
                    return super().select(timeout)
                if not (events := super().select(0)):
                    loop._skipped_s += timeout
                return events

        super().__init__(Selector())

    def time(self) -> float:
        return time.monotonic() + self._skipped_s

    def run_in_executor(self, *job: Any) -> Any:
        future = super().run_in_executor(*job)
        self._in_threads.add(future)
        future.add_done_callback(self._in_threads.discard)
        return future
