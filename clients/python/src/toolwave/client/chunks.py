"""Reads an SDK's stream, and puts each item in the form that the dispatcher takes."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import Any

from toolwave.client.requests import as_json
from toolwave.v1 import dispatcher_pb2 as pb

_END = sentinel("_END")
_REPEATS = {"text", "input_json", "thinking", "signature", "citation"}
_CHAT_REPEATS = ("content.", "refusal.", "tool_calls.", "logprobs.")
"""The SDKs' helpers add these events. They repeat the provider's, each with all the text so far."""


async def pieces(
    stream: Any, on_chunk: Callable[[Any], object] | None
) -> AsyncGenerator[pb.Chunks]:
    async for item in stream if isinstance(stream, AsyncIterable) else _in_thread(stream):
        if on_chunk and inspect.isawaitable(shown := on_chunk(item)):
            await shown
        kind = getattr(item, "type", None)
        if isinstance(item, bytes):
            yield pb.Chunks(sse=item, more=True)
        elif not (kind in _REPEATS or str(kind).startswith(_CHAT_REPEATS)):
            event = item.chunk if kind == "chunk" else item
            if hasattr(event, "snapshot"):
                event = event.model_copy(update={"snapshot": None})
            yield pb.Chunks(events_json=[as_json(event).decode()], more=True)


async def _in_thread(stream: Any) -> AsyncGenerator[Any]:
    items = iter(stream)
    while (item := await asyncio.to_thread(next, items, _END)) is not _END:
        yield item
