"""The proxy's HTTP server: it measures calls to a model, and passes all else through."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from toolwave.budget.asking import with_body
from toolwave.budget.dialects import Dialect, dialect_for
from toolwave.budget.proxy.flight import Backend, Flight, Sent, unmeasured_on_error
from toolwave.budget.proxy.guard import admitted, error_response
from toolwave.budget.proxy.pauses import Pauses
from toolwave.budget.proxy.relay import Relay
from toolwave.budget.routes import Routes
from toolwave.budget.service import BudgetService
from toolwave.common import logs
from toolwave.common.listening import cannot_listen, listen_address, on_signals, tls_context
from toolwave.common.principals import Tokens
from toolwave.common.quotas import quotas
from toolwave.common.settings import Settings
from toolwave.common.upstream import Upstream, forwarded, upstream_url
from toolwave.wire.address import Address
from toolwave.wire.errors import ToolwaveError
from toolwave.wire.limits import MAX_REQUEST_BYTES
from toolwave.wire.model_http import credential_digest, is_aside
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

DEFAULT_COLD_PREFILL_MS = 120_000


def _without_the_error(record: logging.LogRecord) -> bool:
    """aiohttp's account of a malformed request quotes it, key and all."""
    if record.exc_info and record.exc_info[0]:
        record.msg, record.args = f"a request failed with {record.exc_info[0].__name__}", ()
        record.exc_info = None
    return True


_http_log = logging.getLogger("toolwave.http")
_http_log.addFilter(_without_the_error)


class Proxy:
    def __init__(self, settings: Settings, tokens: Tokens | None) -> None:
        if not settings.guarded:
            settings = msgspec.structs.replace(
                settings, max_cold_prefill_ms=DEFAULT_COLD_PREFILL_MS
            )
        self.route, url = Routes(settings).chosen()
        self.upstream = Upstream(upstream_url(url))
        self._service, self._pauses = BudgetService(settings), Pauses()
        self._settings, self._tokens, self._quotas = settings, tokens, quotas(settings)
        self._orphans: dict[Sent, list[tuple[Flight, asyncio.TimerHandle]]] = {}
        self._accounts: set[asyncio.Task[None]] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not isinstance(principal := admitted(request, self._tokens), str):
            return principal
        logs.traceparent.set(request.headers.get("traceparent", ""))
        quota = self._quotas[principal]
        size_bytes = min(request.content_length or 0, MAX_REQUEST_BYTES)
        try:
            quota.take_batch(size_bytes)
        except ToolwaveError as error:
            return error_response(429, error.message)
        try:
            return await self._serve(request, principal)
        finally:
            quota.give_batch(size_bytes)

    async def _serve(self, request: web.BaseRequest, principal: str) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        readable = request.method == "POST" and "Content-Encoding" not in request.headers
        dialect = dialect_for(request.path) if readable else None
        aside = is_aside(request.path)
        try:
            if dialect is None or (aside and self.route.limits.action != "compact"):
                if request.method == "POST":
                    self._pauses.give_way()
                return await self._pass_through(
                    request, request.content if request.body_exists else None
                )
            if (sent := await _read(request, principal)) is None:
                return error_response(413, "the request is larger than 64 MiB; shorten it")
            if aside:
                return await self._pass_through(request, await self._as_compacted(sent, dialect))
            return await self._model_call(request, dialect, sent)
        except ConnectionError:
            return web.Response(status=499)  # The client has gone.

    async def settled(self) -> None:
        """Wait until every request so far has ended and is in the ledger."""
        await asyncio.gather(*self._accounts)

    async def close(self) -> None:
        for sent in list(self._orphans):
            while sent in self._orphans:
                self._adopt(sent).end("cancelled")
        await self.settled()
        await self._pauses.close()
        await self.upstream.close()
        await self._service.close()

    async def _model_call(
        self, request: web.BaseRequest, dialect: Dialect, sent: Sent
    ) -> web.StreamResponse:
        # Requests that are both live are never joined: they may want two different samples.
        if self._orphans and sent in self._orphans:
            flight = self._adopt(sent)
        else:
            headers = forwarded(request.headers)
            headers["Accept-Encoding"] = "identity"
            headers.popall("Content-Length", None)
            compactor = self._service.of(sent.principal)
            backend = Backend(self.route, self.upstream, compactor, self._pauses)
            flight = Flight(backend, dialect, sent, headers)
            account = spawn(flight.account(), "account")
            self._accounts.add(account)
            account.add_done_callback(self._accounts.discard)
        try:
            return await Relay(flight, request, self.upstream, self._settings).run()
        except BaseException:
            self._orphan(flight)
            raise

    def _orphan(self, flight: Flight) -> None:
        """A client that gave up on a long prefill is about to ask again."""
        if flight.prelude is None or flight.ended:
            flight.end("" if flight.complete else "cancelled")
            return
        timer = asyncio.get_running_loop().call_later(
            self._settings.retry_grace_ms / 1000, lambda: self._adopt(flight.sent).end("cancelled")
        )
        self._orphans.setdefault(flight.sent, []).append((flight, timer))

    def _adopt(self, sent: Sent) -> Flight:
        flight, timer = self._orphans[sent].pop(0)
        timer.cancel()
        if not self._orphans[sent]:
            del self._orphans[sent]
        return flight

    async def _as_compacted(self, sent: Sent, dialect: Dialect) -> bytes:
        with unmeasured_on_error():
            ask = with_body(self.route, sent.session, dialect, sent.body, sent.owner)
            return (await self._service.of(sent.principal).recall(ask)).body or sent.body
        return sent.body

    async def _pass_through(self, request: web.BaseRequest, body: object) -> web.StreamResponse:
        target, headers = request.rel_url.raw_path_qs, forwarded(request.headers)
        if isinstance(body, bytes):
            headers.popall("Content-Length", None)
        try:
            reply = await self.upstream.send(request.method, target, headers, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            return error_response(502, self.upstream.explain(error))
        async with reply:
            out = web.StreamResponse(status=reply.status, headers=forwarded(reply.headers))
            await out.prepare(request)
            try:
                async for chunk in reply.content.iter_any():
                    await out.write(chunk)
            except aiohttp.ClientError:
                if request.transport:
                    request.transport.close()  # A clean end would pass for a whole reply.
        return out


async def _read(request: web.BaseRequest, principal: str) -> Sent | None:
    """None if the request is too large."""
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        return None
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        return None
    session = request.headers.get("X-Toolwave-Session", "")
    return Sent(
        request.rel_url.raw_path_qs, credential_digest(request.headers), session, body, principal
    )


@contextlib.asynccontextmanager
async def proxying(settings: Settings) -> AsyncIterator[tuple[Address, Proxy]]:
    """Serve for the length of the block, which gets the address that was bound."""
    address = listen_address(settings)
    tls, trusting = tls_context(settings), address.is_loopback and not settings.token_file
    proxy = Proxy(settings, None if trusting else Tokens(settings))
    loop = asyncio.get_running_loop()

    def new_request(*parts: Any) -> web.BaseRequest:
        return web.BaseRequest(*parts, loop, client_max_size=MAX_REQUEST_BYTES)  # type: ignore[misc, arg-type]

    server = web.Server(
        proxy.handle,
        request_factory=new_request,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        logger=_http_log,
    )
    runner = web.ServerRunner(server, shutdown_timeout=settings.drain_timeout_ms / 2000)
    try:
        await runner.setup()
        try:
            await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
        except OSError:
            raise cannot_listen(address) from None
        yield address._replace(port=runner.addresses[0][1]), proxy
    finally:
        await runner.cleanup()
        await proxy.close()


async def serve_proxy(settings: Settings) -> None:
    """A first SIGTERM or SIGINT lets open requests finish; a second ends them."""
    logs.format_logs(settings)
    task = asyncio.current_task()
    assert task
    stopping = on_signals(task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        async with proxying(settings) as (address, proxy):
            log.info("listening on %s for %s", address, proxy.upstream.url)
            url = f"http{'s' * bool(settings.tls_cert)}://{address}"
            log.info("point your agent at %s, and see `toolwave budget report`", url)
            await stopping.wait()
