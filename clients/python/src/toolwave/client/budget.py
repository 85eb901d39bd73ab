"""The budget client: it measures the model calls of an SDK's client."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Coroutine
from pathlib import Path
from typing import Any, Self

from toolwave.client import sdk_tap
from toolwave.client.link import refuse_remote_settings, require_local
from toolwave.client.loop_thread import LoopThread
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.budget_link import BudgetLink, RemoteBudget
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.standing import trip_line
from toolwave.wire.tasks import spawn
from toolwave.wire.tls import Tls
lazy from toolwave.local.budget import load_budget

log = logging.getLogger("toolwave")


_DOWN = (Reason.UNAVAILABLE, Reason.STORE_UNAVAILABLE, Reason.UNAUTHENTICATED)
_REST_S = 5.0
"""How long a service that is down is left alone, so that no step keeps waiting for it."""


class Budget:
    """Measures a backend, and warns before a conversation gets slow. Use it with `async with`.

    With no `address` the service runs in this process, and `settings` such as `max_ttft_ms=`
    configure it. With `"host:port"` it is a server's.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: object,
    ) -> None:
        refuse_remote_settings(address, config, settings)
        self._address, self._token, self._tls = address, token, tls
        self._settings, self._config = settings, Path(config) if config else None
        self._link: BudgetLink | None = None
        self._records: dict[asyncio.Task[object], str] = {}
        """The records on their way, and their sessions."""
        self._failed_s: float | None = None

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        if self._address is not None:
            self._link = RemoteBudget(self._address, self._token, self._tls)
        else:
            require_local()
            self._link = load_budget(self._settings, self._config)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._recorded(None)
        link, self._link = self._link, None
        if link:
            await link.close()

    def wrap[Sdk](self, client: Sdk, *, session: str = "", route: str = "") -> Sdk:
        """Return a copy of an `AsyncOpenAI` or `AsyncAnthropic` whose model calls are measured.

        The copy shares the original's connections. No fault in measuring fails a call.
        """
        self._opened()
        return sdk_tap.wrap_async(client, sdk_tap.Tap(session, route, self._before, self._after))

    async def report(self, session: str = "") -> pb.GetReportResponse:
        """One session, or the latest ones. `budget.proto` describes the fields."""
        await self._recorded(None)
        return await self._opened().get_report(pb.GetReportRequest(session=session))

    async def _before(self, request: pb.ModelRequest, post: sdk_tap.Post) -> bytes:
        """Check a request. Return the body to send in its place, if it has been compacted."""
        await self._recorded(request.session)
        if not (self._usable() and (link := self._link)):
            return b""
        if not (
            checked := await self._try(link.check_budget(pb.CheckBudgetRequest(request=request)))
        ):
            return b""
        if self._address and (line := trip_line(checked.standing)):
            log.warning("%s", line)
        asked = pb.CompactRequest(request=request) if checked.compact else None
        while asked and (step := await self._try(link.compact(asked))):
            if not step.summary_request:
                if self._address and step.note:
                    log.warning("%s", step.note)
                return step.body
            asked.summary_replies.append(
                await post(step.summary_request, step.summary_timeout_ms / 1000)
            )
        return checked.body

    def _after(self, record: pb.RecordRequestRequest) -> None:
        """Record a model call in the background. Safe from any thread."""

        def start() -> None:
            if self._usable():
                task = spawn(self._try(self._opened().record_request(record)), "record")
                self._records[task] = record.request.session
                task.add_done_callback(self._records.pop)

        if self._link:
            self._loop.call_soon_threadsafe(start)

    async def _recorded(self, session: str | None) -> None:
        await asyncio.sleep(0)  # What `_after` has handed to the loop becomes a task.
        if tasks := [task for task, name in self._records.items() if session in (None, name)]:
            await asyncio.wait(tasks)

    def _usable(self) -> bool:
        resting = self._failed_s is not None and time.monotonic() - self._failed_s < _REST_S
        return self._link is not None and not resting

    async def _try[T](self, work: Awaitable[T]) -> T | None:
        try:
            result = await work
        except Exception as error:
            known = isinstance(error, ToolwaveError)
            if self._failed_s is None:
                log.warning("going on unmeasured: %s", error if known else type(error).__name__)
            if getattr(error, "reason", "") in _DOWN:
                self._failed_s = time.monotonic()
            return None
        self._failed_s = None
        return result

    def _opened(self) -> BudgetLink:
        if self._link is None:
            raise RuntimeError("this Budget is not open; use it inside its `with` block")
        return self._link


class BlockingBudget(LoopThread[Budget]):
    """`Budget` for `OpenAI` and `Anthropic`. Use it with `with`, from any number of threads."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: object,
    ) -> None:
        super().__init__(Budget(address, token=token, tls=tls, config=config, **settings))

    def wrap[Sdk](self, client: Sdk, *, session: str = "", route: str = "") -> Sdk:
        tap = sdk_tap.Tap(session, route, self._inner._before, self._inner._after)
        return sdk_tap.wrap_sync(client, tap, self._wait_if_open)

    def _wait_if_open(self, check: Coroutine[Any, Any, bytes]) -> bytes:
        if self._thread is not None:
            return self._wait(check)
        check.close()
        return b""

    def report(self, session: str = "") -> pb.GetReportResponse:
        return self._wait(self._inner.report(session))
