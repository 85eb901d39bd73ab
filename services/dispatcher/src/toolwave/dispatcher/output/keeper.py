"""Moves long outputs out of memory and into the store, so that nothing must be run twice.

An output is a run of chunks, and an index of the offsets at which they end.
"""

import asyncio
import bisect
import contextlib
import logging
import secrets
from collections.abc import Iterator, Sequence

import msgspec

from toolwave.common import jsontext
from toolwave.common.principals import scoped
from toolwave.common.store import Record, Store
from toolwave.dispatcher.output.clip import Excerpt
from toolwave.dispatcher.output.spool import Spool
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

DEFAULT_READ_CHARS = 10_000
MAX_READ_CHARS = 8_000_000
KEPT_S = 24 * 3600
_TABLE = "outputs"
_CHUNK_CHARS = 2**18
_WRITE_BYTES = 2**22


class Keeper:
    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store, self._max_bytes = store, max_bytes
        self._writing = asyncio.Semaphore(4)
        """It bounds the memory of the chunks under way."""

    def keep(
        self, principal: str, outputs: Sequence[str | Spool], ends_chars: int
    ) -> asyncio.Future[list[Excerpt]]:
        """Store the outputs, close those that are spools, and give the ends of each."""
        return spawn(self._keep(principal, outputs, ends_chars), "keep")

    async def read(self, principal: str, handle: str, offset: int, limit: int) -> tuple[str, int]:
        """Return up to `limit` characters from `offset`, and the length of the whole."""
        key, end = (
            scoped(principal, handle),
            offset + min(limit or DEFAULT_READ_CHARS, MAX_READ_CHARS),
        )
        if handle.isalnum() and (index := await self._store.get(_TABLE, [key])):
            starts = [0, *msgspec.msgpack.decode(index[key], type=list[int])]
            first = bisect.bisect_right(starts, offset) - 1
            keys = [f"{key} {n}" for n in range(first, len(starts) - 1) if starts[n] < end]
            if len(chunks := await self._store.get(_TABLE, keys)) == len(keys):
                text = b"".join(chunks[key] for key in keys).decode()
                return text[offset - starts[first] : end - starts[first]], starts[-1]
        raise ToolwaveError(
            Reason.OUTPUT_NOT_FOUND,
            f"no output has the handle {jsontext.brief(handle)}; copy it from the clipped "
            "result or, if that is old, run the call again",
        )

    async def close(self) -> None:
        await self._store.close()

    async def _keep(
        self, principal: str, outputs: Sequence[str | Spool], ends: int
    ) -> list[Excerpt]:
        handles: list[str | None] = [secrets.token_hex(8) for _ in outputs]
        writes = self._writes([scoped(principal, str(handle)) for handle in handles], outputs)
        on_disk = any(isinstance(output, Spool) for output in outputs)
        try:
            async with self._writing:
                while (
                    records := await asyncio.to_thread(next, writes, [])
                    if on_disk
                    else next(writes, [])
                ):
                    await self._store.put(records)
        except (ToolwaveError, OSError) as error:
            log.warning("a clipped output was not kept: %s", error)
            handles = [None] * len(outputs)
        return [_excerpt(*pair, ends) for pair in zip(outputs, handles, strict=True)]

    def _writes(self, keys: list[str], outputs: Sequence[str | Spool]) -> Iterator[list[Record]]:
        records, size_bytes = [], 0
        for key, output in zip(keys, outputs, strict=True):
            ends = [0]
            for number, chunk in enumerate(_chunks(output)):
                ends.append(ends[-1] + len(chunk))
                records.append(self._record(f"{key} {number}", chunk.encode(errors="replace")))
                if (size_bytes := size_bytes + len(records[-1].value)) >= _WRITE_BYTES:
                    yield records
                    records, size_bytes = [], 0
            records.append(self._record(key, msgspec.msgpack.encode(ends[1:])))
        yield records

    def _record(self, key: str, value: bytes) -> Record:
        return Record(_TABLE, key, value, KEPT_S, keep_bytes=self._max_bytes)


def _chunks(output: str | Spool) -> Iterator[str]:
    if isinstance(output, Spool):
        return output.chunks()
    return (output[at : at + _CHUNK_CHARS] for at in range(0, len(output), _CHUNK_CHARS))


def _excerpt(output: str | Spool, handle: str | None, ends: int) -> Excerpt:
    if isinstance(output, str):
        return Excerpt(output[:ends], output[-ends:], len(output), handle)
    with contextlib.closing(output):
        try:
            return Excerpt(output.head(ends), output.tail(ends), len(output), handle)
        except OSError as error:
            return Excerpt(f"[the output was lost: {error.strerror}]", "", len(output), handle)
