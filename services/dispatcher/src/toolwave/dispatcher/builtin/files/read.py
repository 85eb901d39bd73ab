"""The `read` tool."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import webencodings

from toolwave.dispatcher.builtin.files.base import FILE_PATH, FileTool, counted, object_schema
from toolwave.dispatcher.builtin.files.content import (
    IMAGE_BYTES,
    binary_outcome,
    is_binary,
    is_image,
)
from toolwave.dispatcher.builtin.files.threads import Stop, in_thread
from toolwave.dispatcher.builtin.files.workspace import Location
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, Effect, Outcome, Prepared, ToolSpec

_CHUNK_BYTES = 2**16
_SLOW_S = 0.002
_WARY_S = 1.0
_NEVER = Stop()


class Read(FileTool):
    spec = ToolSpec(
        "read",
        "Read a text file, without line numbers, or view a PNG, JPEG, GIF or WebP image.",
        object_schema(
            {"file_path": FILE_PATH},
            {
                "offset": {"type": "integer", "minimum": 1, "description": "First line, from 1."},
                "limit": {"type": "integer", "minimum": 1, "description": "Number of lines."},
            },
        ),
        Effect(reads=("file:{file_path}",)),
    )
    _slow_until_s = 0.0

    def prepare(self, arguments: Arguments) -> Prepared:
        location = self._locate_file(arguments["file_path"])
        # JSON Schema takes 2.0 for an integer.
        offset = int(arguments.get("offset") or 1)
        limit = int(arguments.get("limit") or 2**63)
        return self._prepared(location, partial(_read, location, offset, limit))

    async def _perform(self, location: Location, work: Callable[[Stop], Outcome]) -> Outcome:
        """Threads that share the interpreter's lock take thrice as long over small files. So
        those are read on the event loop, unless the file system has lately kept it waiting."""
        began_s = time.monotonic()
        if began_s < self._slow_until_s or not _is_small(location):
            return await in_thread(work)
        try:
            return work(_NEVER)
        finally:
            if time.monotonic() - began_s > _SLOW_S:
                self._slow_until_s = time.monotonic() + _WARY_S


def _is_small(location: Location) -> bool:
    try:
        return os.lstat(location.path).st_size <= _CHUNK_BYTES
    except OSError:
        return False


def _read(location: Location, offset: int, limit: int, spool: Spool, stop: Stop) -> Outcome:
    with location.parent() as parent, location.open_file(parent) as file:
        head = file.read(_CHUNK_BYTES)
        if is_binary(webencodings.decode(head, "utf-8")[0]):
            size = counted(os.fstat(file.fileno()).st_size, "byte")
            data = head + file.read(IMAGE_BYTES) if is_image(head) else head
            return binary_outcome(str(location), data, size)
        chunks = chain([head], iter(partial(file.read, _CHUNK_BYTES), b""))
        _copy_lines(webencodings.iter_decode(chunks, "utf-8")[0], offset, limit, spool, stop)
    return Outcome(spool)


def _copy_lines(chunks: Iterable[str], offset: int, limit: int, spool: Spool, stop: Stop) -> None:
    """Work by chunks, since one line may be larger than memory."""
    to_skip, to_copy = offset - 1, limit
    unended = copied = False
    for chunk in chunks:
        stop.check()
        unended = not chunk.endswith("\n")
        _, wanted, to_skip = _split_lines(chunk, to_skip)
        wanted, rest, to_copy = _split_lines(wanted, to_copy)
        spool.write(wanted)
        copied = copied or bool(wanted)
        if rest:
            spool.write(f"[More lines follow; continue with offset {offset + limit}.]")
            return
    if offset > 1 and not copied:
        lines = counted(offset - 1 - to_skip + unended, "line")
        spool.write(f"[Offset {offset} is past the end: the file has {lines}.]")


def _split_lines(text: str, lines: int) -> tuple[str, str, int]:
    """Cut after `lines` line ends: what is before, what is after, and how many were missing."""
    if lines and (found := text.count("\n")) < lines:
        return text, "", lines - found
    rest = text.split("\n", lines)[-1]
    return text[: len(text) - len(rest)], rest, 0
