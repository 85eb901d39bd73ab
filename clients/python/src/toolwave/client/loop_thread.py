"""Keeps an async client open in a thread of its own, for code with no event loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Self


class LoopThread[Inner: AbstractAsyncContextManager[Any]]:
    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        opened: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def live() -> None:
            self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
            try:
                await self._inner.__aenter__()
            except Exception as error:
                opened.set_exception(error)
                return
            opened.set_result(None)
            await self._closing.wait()
            await self._inner.__aexit__(None, None, None)

        thread = threading.Thread(target=asyncio.run, args=[live()], name="toolwave", daemon=True)
        thread.start()
        opened.result()
        self._thread = thread
        return self

    def __exit__(self, *_: object) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._loop.call_soon_threadsafe(self._closing.set)
            thread.join()

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        if self._thread in (None, threading.current_thread()):
            work.close()
            raise RuntimeError(
                f"use a {type(self).__name__} inside its `with` block, and not from an async tool"
            )
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this cancels the batch.
