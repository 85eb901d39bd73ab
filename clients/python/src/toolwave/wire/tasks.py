"""Starts toolwave's tasks the same way on any caller's event loop."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any


def spawn[T](
    work: Coroutine[Any, Any, T], name: str, context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """`work` begins only after this returns, so its owner can note the task first.

    With `create_task`, a loop that has an eager task factory would begin it at once.
    """
    loop = asyncio.get_running_loop()
    return asyncio.Task(work, loop=loop, name=f"toolwave {name}", context=context)
