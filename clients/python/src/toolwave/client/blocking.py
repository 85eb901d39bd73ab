"""The blocking twin of the client."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from toolwave.client.dispatcher import Dispatcher, SchemaFormat
from toolwave.client.loop_thread import LoopThread
from toolwave.client.requests import BatchOptions, RunOptions
from toolwave.client.results import BatchResult, PlannedCall
from toolwave.wire.tls import Tls


class BlockingDispatcher(LoopThread[Dispatcher]):
    """`Dispatcher` for code with no event loop. Use it with `with`, from any number of threads."""

    def __init__(
        self,
        address: str | None = None,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        token: str | None = None,
        tls: Tls | bool | None = None,
        reconnect_s: float = 30,
        folder: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: object,
    ) -> None:
        super().__init__(
            Dispatcher(
                address,
                tools=tools,
                token=token,
                tls=tls,
                reconnect_s=reconnect_s,
                folder=folder,
                config=config,
                **settings,
            )
        )

    def tool_schemas(self, format: SchemaFormat = "openai") -> list[Any]:
        return self._inner.tool_schemas(format)

    @property
    def policy(self) -> str:
        return self._inner.policy

    def run_turn(self, reply: object, **options: Unpack[RunOptions]) -> list[Any]:
        return self._wait(self._inner.run_turn(reply, **options))

    def run_tools(self, steps: object, **options: Unpack[RunOptions]) -> dict[str, Any]:
        return self._wait(self._inner.run_tools(steps, **options))

    def run_parallel(self, tasks: object, **options: Unpack[RunOptions]) -> dict[str, Any]:
        return self._wait(self._inner.run_parallel(tasks, **options))

    def run_batch(
        self,
        *,
        turn: object = None,
        steps: object = None,
        tasks: object = None,
        **options: Unpack[RunOptions],
    ) -> BatchResult:
        return self._wait(self._inner.run_batch(turn=turn, steps=steps, tasks=tasks, **options))

    def plan(
        self,
        *,
        turn: object = None,
        steps: object = None,
        tasks: object = None,
        **options: Unpack[BatchOptions],
    ) -> list[PlannedCall]:
        return self._wait(self._inner.plan(turn=turn, steps=steps, tasks=tasks, **options))

    def read_output(self, handle: str, offset: int = 0, limit: int = 10_000) -> str:
        return self._wait(self._inner.read_output(handle, offset, limit))
