"""Sees one batch through to its answer, over as many streams as that takes."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import random
import time

from toolwave.client import hosting
from toolwave.client.chunks import pieces
from toolwave.client.fallback import last_resort
from toolwave.client.link import has_local
from toolwave.client.open_batch import OpenBatch, Running
from toolwave.client.replies import Reply
from toolwave.client.requests import RunOptions
from toolwave.client.stream import CANCEL_PATIENCE_S, Stream, StreamLost
from toolwave.client.streams import Streams
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import MAX_PAYLOAD_BYTES
from toolwave.wire.tasks import spawn
lazy from toolwave.local.link import fallback_for

log = logging.getLogger("toolwave")

_KEPT_BYTES = 2**25
_MAX_LOSSES = 10
"""A batch that kills each server that gets it must not go on doing so."""
_DELAY_S = (0.02, 1.0)
_PASSING = (Reason.UNAVAILABLE, Reason.OVERLOADED, Reason.STORE_UNAVAILABLE)


class Attempts:
    def __init__(
        self, streams: Streams, start: pb.StartBatch, options: RunOptions, reconnect_s: float
    ) -> None:
        self._streams, self._options, self._reconnect_s = streams, options, reconnect_s
        self._batch = batch = OpenBatch(
            streams.host,
            start,
            contextvars.copy_context(),
            options.get("context"),
            options.get("approve"),
            options.get("on_progress"),
            min(_KEPT_BYTES, (MAX_PAYLOAD_BYTES - start.ByteSize()) // 2),
        )
        self._cancelled = False
        self._reader: asyncio.Task[None] | None = None
        self._read_whole = False
        self._pieces: list[pb.Chunks] = []
        self._losses = 0
        self._store = ""
        self._parent = parent = hosting.current.get()
        if parent and parent.batch.host is not streams.host:
            self._parent = None
        elif parent:
            self._cancelled = parent.interrupted
            if parent.task is not None:
                batch.value = options.get("context", parent.batch.value)
                batch.approve = options.get("approve", parent.batch.approve)
                start.batch.session = start.batch.session or parent.batch.start.batch.session
        start.needs_approval = batch.approve is not None
        start.watch = batch.on_progress is not None
        if streams.address is not None:
            start.fallback = not has_local()  # A full install can work it out, if it comes to that.
            if not start.batch.request_id:
                start.private_id, start.batch.request_id = True, os.urandom(12).hex()

    async def answer(self, source: object) -> pb.RunBatchResponse:
        """`source` is the model's stream, if the batch is a streamed turn."""
        token = self._options.get("cancel")
        if token is None and source is None:
            return await self._until_answered()
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            if token:
                self._cancelled |= token.cancelled
                stack.enter_context(
                    token.listening(lambda: loop.call_soon_threadsafe(self._cancel))
                )
            if source is not None:
                self._reader = spawn(self._forward(source), "model stream")
                stack.push_async_callback(_finish, self._reader)
            return await self._until_answered()

    async def _until_answered(self) -> pb.RunBatchResponse:
        batch, deadline_s, delay_s = self._batch, None, _DELAY_S[0]
        try:
            while True:
                try:
                    ready = None if self._parent else self._streams.ready
                    return await self._attempt(ready or await self._stream())
                except ToolwaveError as error:
                    why = error
                if isinstance(why, StreamLost):
                    self._losses, deadline_s = self._losses + 1, None
                    if self._reader and not self._cancelled:
                        await asyncio.wait([self._reader])
                elif self._do_without_id(why):
                    continue
                deadline_s = deadline_s or time.monotonic() + self._reconnect_s
                if not self._may_retry(why) or time.monotonic() >= deadline_s:
                    break
                await asyncio.sleep(delay_s * random.uniform(0.5, 1))
                delay_s = min(2 * delay_s, _DELAY_S[1])
        finally:
            if self._losses:
                left = [r for r in batch.known.values() if isinstance(r, Running) and not r.stream]
                await self._streams.host.stop(left)
        if not self._losses:
            raise why
        if has_local():
            self._fill_in_stream()
            batch.fallback = fallback_for(
                batch.start, self._streams.host.tools, self._streams.offered
            )
        if batch.fallback is None:
            problem = f"the dispatcher was lost, and its own tools may have run: {why}"
            raise ToolwaveError(why.reason, problem)
        log.warning("a batch lost its dispatcher, and is answered from what is known: %s", why)
        return last_resort(batch, batch.fallback)

    async def _stream(self) -> Stream:
        """A nested batch must be on its parent's stream, or it could wait for its parent."""
        while (parent := self._parent) and parent.task and not parent.interrupted:
            if parent.stream:
                return parent.stream
            await asyncio.sleep(_DELAY_S[0])
        self._cancelled |= bool(parent and parent.interrupted)
        return await self._streams.live()

    async def _attempt(self, stream: Stream) -> pb.RunBatchResponse:
        batch, start, parent = self._batch, self._batch.start, self._parent
        if stream.failure:
            raise ToolwaveError(Reason.UNAVAILABLE, stream.failure.message)
        if parent:
            start.ClearField("parent_call_key")
            if parent.task and parent.stream is stream:
                start.parent_call_key = parent.key
        self._fill_in_stream()
        if self._losses:
            start.resume.CopyFrom(_resume(batch, self._store))
        else:
            self._store = stream.registered.result().store
        answer = stream.send(batch)
        if self._cancelled:  # In the same message as the start, so that nothing runs.
            stream.cancel(batch)
        try:
            return await answer
        except asyncio.CancelledError:
            # The caller may go on to touch what the tools touch, so they must have stopped.
            if batch.stream:
                batch.answer = answer = asyncio.get_running_loop().create_future()
                self._cancel()
                with contextlib.suppress(ToolwaveError, TimeoutError):
                    await asyncio.wait_for(answer, CANCEL_PATIENCE_S)
            self._losses += 1  # So that any call which is left is stopped.
            raise

    def _fill_in_stream(self) -> None:
        if self._reader:
            self._batch.start.batch.stream.CopyFrom(
                _joined(self._pieces, more=not self._read_whole)
            )

    def _may_retry(self, why: ToolwaveError) -> bool:
        if self._cancelled or self._streams.closed or self._streams.address is None:
            return False
        if not self._losses:
            return why.reason == Reason.UNAVAILABLE
        named = bool(self._batch.start.batch.request_id)
        return named and why.reason in _PASSING and self._losses < _MAX_LOSSES

    def _do_without_id(self, why: ToolwaveError) -> bool:
        """An id of the client's own is no reason to stop work while the store is down."""
        start = self._batch.start
        if self._losses or why.reason != Reason.STORE_UNAVAILABLE or not start.private_id:
            return False
        start.private_id, start.batch.request_id = False, ""
        return True

    def _cancel(self) -> None:
        self._cancelled = True
        if self._reader and self._reader is not asyncio.current_task():
            self._reader.cancel()
        if self._batch.stream:
            self._batch.stream.cancel(self._batch)

    async def _forward(self, source: object) -> None:
        try:
            async for piece in pieces(source, self._options.get("on_chunk")):
                self._pieces.append(piece)
                self._send(piece)
        except BaseException:
            self._cancel()
            raise
        self._read_whole = True
        self._send(pb.Chunks())

    def _send(self, piece: pb.Chunks) -> None:
        if stream := self._batch.stream:
            message = stream.outbox.message(piece.ByteSize())
            message.chunks.add(batch_key=self._batch.start.batch_key, chunks=piece)


async def _finish(reader: asyncio.Task[None]) -> None:
    reader.cancel()
    await asyncio.wait([reader])
    if not reader.cancelled():
        reader.result()


def _joined(parts: list[pb.Chunks], *, more: bool) -> pb.Chunks:
    events = itertools.chain.from_iterable(part.events_json for part in parts)
    return pb.Chunks(events_json=events, sse=b"".join(part.sse for part in parts), more=more)


def _resume(batch: OpenBatch, store: str) -> pb.Resume:
    resume = pb.Resume(store=store, accepted=batch.fallback is not None)
    for (index, step), known in batch.known.items():
        call = resume.calls.add(index=index, step=step, running=isinstance(known, Running))
        if isinstance(known, Reply):
            known.write_to(call.result).SetInParent()
    return resume
