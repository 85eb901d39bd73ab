"""Listens to an SDK's HTTP client, where every helper, retry and kind of stream looks the same.

The openai and anthropic SDKs send everything through one httpx client's `send`. Replies go to the
service as timed bytes, so nothing is parsed here.
"""

import asyncio
import contextlib
import copy
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple, cast

from toolwave.client.trace_context import current_traceparent
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.limits import MAX_PAYLOAD_BYTES
from toolwave.wire.model_http import REFUSED_AS_MALFORMED, credential_digest, is_aside, model_path

Post = Callable[[bytes, float], Awaitable[pb.RawReply]]
"""Sends another body where a request was going, with a time limit in seconds."""


class Tap(NamedTuple):
    session: str
    route: str
    before: Callable[[pb.ModelRequest, Post], Coroutine[Any, Any, bytes]]
    after: Callable[[pb.RecordRequestRequest], None]

    def exchange(self, request: Any) -> Exchange | None:
        url = request.url
        if request.method != "POST" or not model_path(url.path):
            return None
        asked = pb.ModelRequest(
            session=self.session,
            route=self.route or f"{url.scheme}://{url.netloc.decode()}",
            path=url.path,
            body=request.content,
            credential_digest=credential_digest(request.headers),
        )
        return Exchange(self, asked)


class Exchange:
    def __init__(self, tap: Tap, asked: pb.ModelRequest) -> None:
        self._tap = tap
        self._record = pb.RecordRequestRequest(request=asked, traceparent=current_traceparent())
        self.asked = self._record.request
        self._room_bytes = MAX_PAYLOAD_BYTES - len(asked.body)
        self._start_s: float | None = None

    def begin(self, request: Any, body: bytes) -> Any:
        """Return the request to send: with `body`, unless that is empty."""
        self._record.sent_original = not body
        self._start_s = None if is_aside(self.asked.path) else time.monotonic()
        return _with_body(request, body) if body else request

    def answered(self, response: Any) -> None:
        self._record.reply.status = response.status_code
        self._record.reply.content_type = response.headers.get("content-type", "")

    def note(self, chunk: bytes) -> bytes:
        self._room_bytes -= len(chunk) + 32
        if self._start_s is not None and self._room_bytes > 0:
            at_ms = (time.monotonic() - self._start_s) * 1000
            self._record.reply.chunks.add(at_ms=at_ms, data=chunk)
        return chunk

    def end(self) -> None:
        if self._start_s is not None:
            self._record.reply.total_ms = (time.monotonic() - self._start_s) * 1000
            self._start_s = None
            self._tap.after(self._record)


def wrap_async[Sdk](client: Sdk, tap: Tap) -> Sdk:
    http = _http_client(client, "Budget", is_async=True)

    async def send(request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (exchange := tap.exchange(request)) is None:
            return await http.send(request, stream=stream, **options)

        async def post(body: bytes, timeout_s: float) -> pb.RawReply:
            with contextlib.suppress(Exception):  # The service then says that there was no reply.
                async with asyncio.timeout(timeout_s):
                    return _raw(await http.send(_with_body(request, body, timeout_s), **options))
            return pb.RawReply()

        body = await tap.before(exchange.asked, post)
        try:
            response = await http.send(exchange.begin(request, body), stream=True, **options)
            if body and response.status_code in REFUSED_AS_MALFORMED:
                await response.aclose()
                response = await http.send(exchange.begin(request, b""), stream=True, **options)
        except BaseException:
            exchange.end()
            raise
        exchange.answered(response)
        chunks, close = response.aiter_bytes, response.aclose

        async def noted(chunk_size: int | None = None) -> AsyncIterator[bytes]:
            try:
                async for chunk in chunks(chunk_size):
                    yield exchange.note(chunk)
            finally:
                await closed()

        async def closed() -> None:
            exchange.end()
            await close()

        response.aiter_bytes = noted
        if stream:
            response.aclose = closed
        else:
            await response.aread()
        return response

    async def leave_open() -> None: ...

    return _with_sender(client, http, send=send, aclose=leave_open)


def wrap_sync[Sdk](client: Sdk, tap: Tap, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> Sdk:
    http = _http_client(client, "BlockingBudget", is_async=False)

    def send(request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (exchange := tap.exchange(request)) is None:
            return http.send(request, stream=stream, **options)

        async def post(body: bytes, timeout_s: float) -> pb.RawReply:
            with contextlib.suppress(Exception):  # The service then says that there was no reply.
                work = asyncio.to_thread(http.send, _with_body(request, body, timeout_s), **options)
                return _raw(await asyncio.wait_for(work, timeout_s))
            return pb.RawReply()

        body = wait(tap.before(exchange.asked, post))
        try:
            response = http.send(exchange.begin(request, body), stream=True, **options)
            if body and response.status_code in REFUSED_AS_MALFORMED:
                response.close()
                response = http.send(exchange.begin(request, b""), stream=True, **options)
        except BaseException:
            exchange.end()
            raise
        exchange.answered(response)
        chunks, close = response.iter_bytes, response.close

        def noted(chunk_size: int | None = None) -> Iterator[bytes]:
            try:
                yield from map(exchange.note, chunks(chunk_size))
            finally:
                closed()

        def closed() -> None:
            exchange.end()
            close()

        response.iter_bytes = noted
        if stream:
            response.close = closed
        else:
            response.read()
        return response

    return _with_sender(client, http, send=send, close=lambda: None)


def _with_body(request: Any, body: bytes, timeout_s: float | None = None) -> Any:
    """With `timeout_s`, it is a request of its own, and no retry of this one."""
    dropped = {"content-length", "idempotency-key" if timeout_s else ""}
    headers = [pair for pair in request.headers.multi_items() if pair[0].lower() not in dropped]
    extensions = dict(request.extensions)
    if timeout_s:
        extensions["timeout"] = {**extensions.get("timeout", {}), "read": timeout_s}
    return type(request)("POST", request.url, headers=headers, content=body, extensions=extensions)


def _raw(response: Any) -> pb.RawReply:
    kind = response.headers.get("content-type", "")
    return pb.RawReply(
        status=response.status_code, content_type=kind, chunks=[pb.Chunk(data=response.content)]
    )


def _http_client(client: object, wrapper: str, *, is_async: bool) -> Any:
    http: Any = getattr(client, "_client", None)
    if not (hasattr(client, "with_options") and hasattr(http, "send")):
        name = type(client).__name__
        raise TypeError(f"{name} is no SDK client; wrap the OpenAI or Anthropic object itself")
    if inspect.iscoroutinefunction(http.send) != is_async:
        other = "BlockingBudget" if is_async else "Budget"
        raise TypeError(f"{wrapper} cannot wrap {type(client).__name__}; use {other}")
    return http


def _with_sender[Sdk](client: Sdk, http: Any, **methods: object) -> Sdk:
    """The twin must not close what it shares, as an SDK's own would when it is collected."""
    twin = copy.copy(http)
    vars(twin).update(methods)
    return cast(Sdk, cast(Any, client).with_options(http_client=twin))
