"""Passes a flight's reply to one client, and keeps that client from giving up on a long wait."""

import asyncio
import logging
import time

import aiohttp
import msgspec
from aiohttp import web

from toolwave.budget.conversation import Json
from toolwave.budget.dialects.base import at
from toolwave.budget.meter import Meter
from toolwave.budget.proxy.flight import Flight
from toolwave.budget.proxy.guard import error_object, error_response
from toolwave.common.settings import Settings
from toolwave.common.upstream import Upstream, forwarded
from toolwave.wire.durations import duration

log = logging.getLogger("toolwave")

_MAX_ERROR_BYTES = 2**16


class Broken(Exception):
    """The backend's part has failed. The arguments are a name for that, and an explanation."""


class Relay:
    def __init__(
        self, flight: Flight, request: web.BaseRequest, upstream: Upstream, settings: Settings
    ) -> None:
        self._flight, self._request, self._upstream = flight, request, upstream
        self._heartbeat_s = settings.heartbeat_ms / 1000
        self._token_timeout_ms = settings.token_timeout_ms
        self._beat_at_s = time.monotonic() + self._heartbeat_s
        self._out = web.StreamResponse()

    async def run(self) -> web.StreamResponse:
        """Ends the flight, unless the client hangs up: that raises, and leaves it for a retry."""
        flight = self._flight
        try:
            reply = await self._head()
            assert flight.meter
            if not self._out.prepared:
                await self._begin(reply, flight.meter)
            elif not flight.meter.streamed:
                await self._out.write(flight.dialect.error_event(await _late_error(reply)))
                flight.end()
                return self._out
            if flight.prelude:
                await self._out.write(bytes(flight.prelude))
            while chunk := await self._next_chunk(reply, flight.meter):
                flight.note(chunk)
                await self._out.write(chunk)
        except Broken as broken:
            flight.end(broken.args[0])
            return await self._fail(broken.args[1])
        flight.end()
        return self._out

    async def _head(self) -> aiohttp.ClientResponse:
        head = self._flight.head
        while not head.done():
            await asyncio.wait([head], timeout=self._beat_at_s - time.monotonic())
            if not head.done():
                await self._beat()
        try:
            return head.result()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Broken("no_reply", self._upstream.explain(error)) from None

    async def _begin(self, reply: aiohttp.ClientResponse, meter: Meter) -> None:
        headers = forwarded(reply.headers)
        if meter.streamed:
            headers.popall("Content-Length", None)
        self._out = web.StreamResponse(status=reply.status, headers=headers)
        await self._out.prepare(self._request)

    async def _next_chunk(self, reply: aiohttp.ClientResponse, meter: Meter) -> bytes:
        while True:
            # A backend's own keep-alives count for nothing, since many clients ignore them.
            silent_ms, now_s = self._flight.elapsed_ms - meter.latest_ms, time.monotonic()
            wait_s = max(self._beat_at_s - now_s, self._heartbeat_s - silent_ms / 1000)
            if wait_s <= 0:
                await self._beat()
                continue
            if meter.reading.ttft_ms is not None:
                left_s = (self._token_timeout_ms - silent_ms) / 1000
                if left_s <= 0 and not reply.content.is_eof():
                    limit = duration(self._token_timeout_ms)
                    problem = f"the backend sent no token for {limit}; raise --token-timeout-ms"
                    raise Broken("timeout", f"{problem} if it needs longer")
                wait_s = min(wait_s, left_s)
            try:
                async with asyncio.timeout(wait_s):
                    return await reply.content.readany()
            except aiohttp.ClientError as error:
                raise Broken("cut_off", self._upstream.explain(error)) from None
            except TimeoutError:
                continue

    async def _beat(self) -> None:
        flight, meter = self._flight, self._flight.meter
        self._beat_at_s = time.monotonic() + self._heartbeat_s
        if not flight.streams or (meter and not meter.between_events):
            return
        if not self._out.prepared:  # Some backends send no status until their prefill has ended.
            self._out.content_type = flight.dialect.stream_type
            self._out.headers["Cache-Control"] = "no-cache"
            await self._out.prepare(self._request)
        from_sdk = "X-Stainless-Lang" in self._request.headers
        await self._out.write(flight.dialect.heartbeat(meter.latest if meter else None, from_sdk))

    async def _fail(self, problem: str) -> web.StreamResponse:
        log.warning("%s", problem)
        meter = self._flight.meter
        if not self._out.prepared:
            return error_response(502, problem)
        if self._flight.streams and (meter is None or meter.between_events):
            await self._out.write(self._flight.dialect.error_event(error_object(problem)))
        elif transport := self._request.transport:
            transport.close()  # A clean end would pass for a whole reply.
        return self._out


async def _late_error(reply: aiohttp.ClientResponse) -> Json:
    """The backend's own error, which came after a heartbeat had promised a stream."""
    error = error_object(f"the backend answered {reply.status}, and with no stream; see its log")
    body = b""
    try:
        while len(body) < _MAX_ERROR_BYTES and (chunk := await reply.content.readany()):
            body += chunk
        own = at(msgspec.json.decode(body), "error")
    except aiohttp.ClientError, ValueError, RecursionError:
        return error
    return error | (own if isinstance(own, dict) else {"message": own} if own else {})
