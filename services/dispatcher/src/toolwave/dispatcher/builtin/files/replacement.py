"""Replaces a string in a text whose lines may end in LF, CRLF or both."""

import io
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator

from toolwave.dispatcher.builtin.files.threads import Stop

_CRLF = re.compile("\r\n")
_LINE_END = re.compile("\r?\n")


class Occurrences:
    """Where `old` is in `text`. Unless `old` spells out a CR, its LF stands for either line end."""

    def __init__(self, text: str, old: str) -> None:
        self._text = text
        self._old = old
        self._exact = "\r" in old or "\r\n" not in text
        self._searched = text if self._exact else text.replace("\r\n", "\n")
        self.count = self._searched.count(old)

    @property
    def unique(self) -> bool:
        # `count` misses occurrences that overlap, as "aa" does in "aaa".
        first = self._searched.find(self._old)
        return first >= 0 and self._searched.find(self._old, first + 1) < 0

    def replaced(self, new: str, stop: Stop) -> str:
        if self._exact:
            return self._text.replace(self._old, new)
        old_lines, new_lines = self._old.split("\n"), new.split("\n")
        pairs = enumerate(zip(old_lines[:-1], new_lines[:-1], strict=False))
        shorter = min(len(old_lines), len(new_lines)) - 1
        same = next((index for index, (before, after) in pairs if before != after), shorter)
        result = io.StringIO(newline="")
        copied = 0
        for start, end in self._spans():
            stop.check()
            result.write(self._text[copied:start])
            if "\r\n" in new:
                result.write(new)
            else:
                ends = self._line_ends(start, end, len(new_lines) - 1, same)
                result.writelines(map(str.__add__, new_lines, [*ends, ""], strict=True))
            copied = end
        result.write(self._text[copied:])
        return result.getvalue()

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Each occurrence's place in the text that still has its CRs."""
        crlfs = enumerate(_CRLF.finditer(self._text))
        dropped = array("q", (crlf.start() - earlier for earlier, crlf in crlfs))
        end = 0
        while (start := self._searched.find(self._old, end)) >= 0:
            end = start + len(self._old)
            yield start + bisect_left(dropped, start), end + bisect_left(dropped, end)

    def _line_ends(self, start: int, end: int, wanted: int, same: int) -> list[str]:
        """Reuse a span's line ends, adding or dropping some after its `same` unchanged lines."""
        ends = _LINE_END.findall(self._text, start, end)
        added = wanted - len(ends)
        if added <= 0:
            return ends[:same] + ends[same - added :]
        return (
            ends[:same] + [ends[same] if ends[same:] else self._end_at(end)] * added + ends[same:]
        )

    def _end_at(self, position: int) -> str:
        """How the line at `position` ends or, if it does not, the line before."""
        newline = self._text.find("\n", position)
        if newline < 0:
            newline = self._text.rfind("\n")
        return "\r\n" if self._text.endswith("\r", 0, newline) else "\n"
