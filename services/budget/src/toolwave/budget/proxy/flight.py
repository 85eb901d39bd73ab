"""One model request on its way to the backend and back. It can outlive its client."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict

from toolwave.budget.asking import Ask, with_body
from toolwave.budget.checks import surely_tripped
from toolwave.budget.compaction.ahead import Pause, use_pause
from toolwave.budget.compaction.compactor import Compactor
from toolwave.budget.dialects import Dialect
from toolwave.budget.meter import Meter
from toolwave.budget.proxy.pauses import Pauses
from toolwave.budget.reading import Reading
from toolwave.budget.routes import NamedRoute
from toolwave.common.upstream import Upstream
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import ToolwaveError
from toolwave.wire.model_http import REFUSED_AS_MALFORMED
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

_CHECK_DELAY_S = 0.05
"""Reading a long request takes milliseconds, which are better spent while the backend works."""
_STORE_PATIENCE_S = 5.0
_MAX_PRELUDE_BYTES = 2**20


class Sent(NamedTuple):
    """What makes a retry identical."""

    target: str
    owner: str
    session: str
    body: bytes
    principal: str = ""


class Backend(NamedTuple):
    """What all the flights to one backend share."""

    route: NamedRoute
    upstream: Upstream
    compactor: Compactor
    pauses: Pauses


class Flight:
    def __init__(
        self, backend: Backend, dialect: Dialect, sent: Sent, headers: CIMultiDict[str]
    ) -> None:
        self.dialect, self.sent = dialect, sent
        self.meter: Meter | None = None
        self.prelude: bytearray | None = bytearray()
        """All of the reply so far, for a retry. None once a token has come."""
        self._backend, self._headers = backend, headers
        self._compacts = backend.route.limits.action == "compact"
        self._leaving: Ask | None = None
        """The request as the backend gets it, once a compacting route has checked it."""
        self._just_compacted = False
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Reading] = loop.create_future()
        self._start_s = time.monotonic()
        backend.pauses.arrived()
        self.head = spawn(self._send(), "upstream")

    @property
    def elapsed_ms(self) -> float:
        return (time.monotonic() - self._start_s) * 1000

    @property
    def ended(self) -> bool:
        return self._ended.done()

    @property
    def complete(self) -> bool:
        """Clients hang up on the last event, without waiting for the stream to close."""
        return self.meter is not None and self.meter.saw_end

    @functools.cached_property
    def ask(self) -> Ask | None:
        sent = self.sent
        with unmeasured_on_error():
            return with_body(self._backend.route, sent.session, self.dialect, sent.body, sent.owner)
        return None

    @property
    def streams(self) -> bool:
        if self.meter:
            return self.meter.streamed
        return bool(self.ask and self.ask.conversation and self.ask.conversation.streams)

    def note(self, chunk: bytes) -> None:
        assert self.meter
        self.meter.feed(chunk, self.elapsed_ms)
        if self.prelude is not None:
            self.prelude += chunk
            if self.meter.reading.ttft_ms is not None or len(self.prelude) > _MAX_PRELUDE_BYTES:
                self.prelude = None

    def end(self, error: str = "") -> None:
        """Hangs up on the backend, unless its reply is complete."""
        if self.ended:
            return
        self._backend.pauses.left()
        if not self.head.cancel() and not self.head.exception():
            reply = self.head.result()
            (reply.release if reply.content.is_eof() else reply.close)()
        reading = (self.meter or Meter(self.dialect, 0, "")).finish(self.elapsed_ms)
        reading.error = error or reading.error
        self._ended.set_result(reading)

    async def account(self) -> None:
        """Runs beside the relay, which nothing that happens here can disturb."""
        backend = self._backend
        ledger = backend.compactor.ledger
        with unmeasured_on_error():
            await asyncio.wait([self._ended], timeout=None if self._compacts else _CHECK_DELAY_S)
            if ledger.overloaded or not (ask := self._leaving or self.ask):
                return
            if not self._compacts:
                await ledger.check(ask)
            reading = await asyncio.shield(self._ended)
            await ledger.record(ask, reading, self._headers.get("traceparent", ""))
            if self._leaving and self.meter and not reading.error:
                backend.pauses.use(self._use_pause(ask, self.meter))

    async def _send(self) -> aiohttp.ClientResponse:
        if self._compacts and self.ask:
            with unmeasured_on_error():
                await self._prepare(self.ask)
        self._backend.pauses.give_way()
        leaving = self._leaving
        reply = await self._post(leaving.body if leaving and leaving.body else self.sent.body)
        # llama.cpp answers 500 when its chat template objects, which it would do from the start.
        refused = reply.status in REFUSED_AS_MALFORMED or (
            self._just_compacted and reply.status == 500
        )
        if leaving and leaving.rewritten and refused:
            reply.close()
            self._leaving = None
            reply = await self._post(self.sent.body)
            with unmeasured_on_error():
                if reply.status == 200:
                    await self._backend.compactor.refused(leaving)
        plain = reply.headers.get("Content-Encoding", "identity") == "identity"
        kind = reply.content_type if plain else ""
        self.meter = Meter(self.dialect, reply.status, kind, keep=self._compacts)
        return reply

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        self._start_s = time.monotonic()
        return await self._backend.upstream.send("POST", self.sent.target, self._headers, body)

    async def _prepare(self, ask: Ask) -> None:
        compactor, pauses = self._backend.compactor, self._backend.pauses
        drafting = pauses.drafting if pauses.drafting and pauses.drafting[0] in ask.marks else None
        if not drafting:
            pauses.give_way()
        self._leaving = ask = await compactor.recall(ask)
        if compactor.ledger.overloaded:
            return
        async with asyncio.timeout(_STORE_PATIENCE_S):
            standing = await compactor.ledger.check(ask)
        if surely_tripped(standing):
            if drafting and (case := await compactor.study(ask)) and case.needs_summary:
                await drafting[1].wait()  # It is this request's own summary, and half done.
            pauses.give_way()
            self._leaving = (await compactor.compact(ask, self._fetch)).ask
            self._just_compacted = self._leaving is not ask

    async def _fetch(self, body: bytes, *, whole: bool = True) -> pb.RawReply:
        timeout_s = self._backend.route.limits.summary_timeout_ms / 1000
        return await self._backend.upstream.fetch(
            self.sent.target, self._headers, body, timeout_s, whole
        )

    async def _use_pause(self, ask: Ask, meter: Meter) -> None:
        pauses, done = self._backend.pauses, asyncio.Event()

        async def summarise(body: bytes) -> pb.RawReply:
            pauses.drafting = (ask.tip, done)
            return await self._fetch(body)

        def not_drafting() -> None:
            pauses.drafting = None if pauses.drafting == (ask.tip, done) else pauses.drafting
            done.set()

        warm = functools.partial(self._fetch, whole=False)
        try:
            await use_pause(
                self._backend.compactor,
                ask,
                meter,
                Pause(summarise, not_drafting, warm, asyncio.sleep),
            )
        finally:
            not_drafting()


@contextlib.contextmanager
def unmeasured_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Any other error's text may quote the request.
        why = error.message if isinstance(error, ToolwaveError) else type(error).__name__
        log.warning("a request was passed on unmeasured: %s", why)
