"""Runs one piece of background work while the backend has no real request, and no longer."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")


class Pauses:
    def __init__(self) -> None:
        self._requests = 0
        self._work: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.drafting: tuple[str, asyncio.Event] | None = None
        """The mark of the conversation that is being summarised, and the end of that."""

    def arrived(self) -> None:
        self._requests += 1

    def left(self) -> None:
        self._requests -= 1

    def give_way(self) -> None:
        if self._work:
            self._work.cancel()

    def use(self, work: Coroutine[Any, Any, None]) -> None:
        if self._requests:
            work.close()
            return
        self.give_way()
        self._work = spawn(work, "compaction ahead")
        self._tasks.add(self._work)
        self._work.add_done_callback(self._ended)

    async def close(self) -> None:
        self.give_way()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("compaction ahead of need broke with %s", type(error).__name__)
