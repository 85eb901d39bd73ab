"""Runs blocking work off the event loop, in a way that a cancel can stop and outwait."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# The loop's own executor has a handful of threads, which a few long searches would fill.
_THREADS = ThreadPoolExecutor(128, thread_name_prefix="toolwave-tool")


class Stopped(Exception):
    """The work gave up because its call was cancelled."""


class Stop(threading.Event):
    """Set when the call is cancelled."""

    def check(self) -> None:
        if self.is_set():
            raise Stopped


async def in_thread[T](work: Callable[[Stop], T]) -> T:
    """Run `work`. If cancelled, wait for it to stop; if it completes anyway, return its result."""
    stop = Stop()
    job = _THREADS.submit(work, stop)
    done = asyncio.wrap_future(job)
    try:
        await asyncio.wait([done])
    except asyncio.CancelledError:
        stop.set()
        job.cancel()
        while not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        if done.cancelled() or done.exception():
            raise
        if task := asyncio.current_task():
            task.uncancel()
    return done.result()
