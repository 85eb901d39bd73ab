"""Collects one call's output in bounded memory, however much there is."""

import codecs
import tempfile
from collections import deque
from collections.abc import Iterator

from toolwave.wire.limits import UTF8_WIDEST

KEPT_BYTES = 64 * 2**20
"""How much of one call's output is kept. Past that, its middle is dropped."""

_TAIL_BYTES = 2**20
_MEMORY_BYTES = 2**18


def clean(text: str) -> str:
    """Replace NUL, which providers and their databases refuse."""
    return text.replace("\0", "\N{SYMBOL FOR NULL}")


class Spool:
    """Text written piece by piece: in memory while short, then in an unnamed file.

    One writer at a time, in any thread. Reading starts after the last write.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0
        self._bytes = 0
        self._overflow: deque[str] = deque()
        self._overflow_chars = 0
        self._dropped_chars = 0

    def __len__(self) -> int:
        """The characters written, dropped ones included."""
        return self._chars

    def write_bytes(self, data: bytes) -> None:
        """Append UTF-8, which may be invalid or end in the middle of a character."""
        self._append(self._decoder.decode(data))

    def write(self, text: str) -> None:
        """Append text, after whatever `write_bytes` left unfinished."""
        self._append(self._decoder.decode(b"", final=True))
        for start in range(0, len(text), _MEMORY_BYTES):
            self._append(text[start : start + _MEMORY_BYTES])

    def head(self, chars: int) -> str:
        self._finish()
        self._file.seek(0)
        return self._file.read(chars * UTF8_WIDEST).decode(errors="ignore")[:chars]

    def tail(self, chars: int) -> str:
        self._finish()
        self._file.seek(max(0, self._bytes - chars * UTF8_WIDEST))
        return self._file.read().decode(errors="ignore")[-chars:]

    def chunks(self) -> Iterator[str]:
        """All that was kept, in pieces of bounded size."""
        self._finish()
        self._file.seek(0)
        return codecs.iterdecode(iter(lambda: self._file.read(_MEMORY_BYTES), b""), "utf-8")

    def close(self) -> None:
        self._file.close()

    def _append(self, text: str) -> None:
        if not text:
            return
        text = clean(text)
        self._chars += len(text)
        if self._bytes < KEPT_BYTES - _TAIL_BYTES:
            self._store(text)
            return
        self._overflow.append(text)
        self._overflow_chars += len(text)
        while self._overflow_chars - len(self._overflow[0]) >= _TAIL_BYTES:
            dropped = len(self._overflow.popleft())
            self._overflow_chars -= dropped
            self._dropped_chars += dropped

    def _store(self, text: str) -> None:
        self._file.seek(self._bytes)
        self._bytes += self._file.write(text.encode(errors="replace"))

    def _finish(self) -> None:
        self.write("")
        if self._dropped_chars:
            self._store(f"\n[{self._dropped_chars:,} characters past 64 MiB were not kept]\n")
            self._dropped_chars = 0
        while self._overflow:
            self._store(self._overflow.popleft())
