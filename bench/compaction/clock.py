"""An event loop on which sleeping takes no time, so that hours of a session replay in seconds."""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine
from typing import Any
from unittest import mock


class _Skipper(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "every task waits for another"
        self.now_s += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor[T](
        self, _: object, work: Callable[..., T], *args: object
    ) -> asyncio.Future[T]:
        """At once, or the clock would run on while a thread worked."""
        done = self.create_future()
        done.set_result(work(*args))
        return done


def run_virtually[T](work: Coroutine[Any, Any, T]) -> T:
    skipper, epoch_s = _Skipper(), round(time.time())
    with (
        mock.patch.multiple(
            time, monotonic=lambda: skipper.now_s, time=lambda: epoch_s + skipper.now_s
        ),
        asyncio.Runner(loop_factory=lambda: _Loop(skipper)) as runner,
    ):
        return runner.run(work)
