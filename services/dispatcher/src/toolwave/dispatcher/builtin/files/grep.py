"""The `grep` tool."""

import codecs
import os
import re
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby, islice
from operator import itemgetter

from toolwave.dispatcher.builtin.files.base import FileTool, object_schema
from toolwave.dispatcher.builtin.files.ripgrep import PATTERN_BYTES, Ripgrep
from toolwave.dispatcher.builtin.files.search import Found, Search, Selection, in_order, report
from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.builtin.files.workspace import Location, system_bytes
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, Effect, Outcome, Prepared, ToolSpec

Lines = Generator[bytes]

_FLAGS = (
    "--with-filename",
    "--line-number",
    "--byte-offset",
    "--crlf",
    "--max-columns=500",
    "--max-columns-preview",
)
_CUT_MARK = b" [... omitted end of long line]"
_SORTED_IN_MEMORY = 20_000
_BINARY = re.compile(rb": (?:binary file matches|WARNING: stopped searching binary file) .*\)$")


class Grep(FileTool):
    spec = ToolSpec(
        "grep",
        "Search the content of files; prints path:line:text. "
        "Skips binary files and what .gitignore hides, unless you name that path.",
        object_schema(
            {
                "pattern": {
                    "type": "string",
                    "description": "A ripgrep regex, matched within a line. (?i) ignores case.",
                }
            },
            {
                "path": {"type": "string", "description": "File or folder; default the workspace."},
                "include": {"type": "string", "description": "A glob such as *.{ts,tsx}."},
            },
        ),
        Effect(reads=("file:{path}",)),
    )

    def prepare(self, arguments: Arguments) -> Prepared:
        system_bytes(arguments["pattern"], "the pattern", PATTERN_BYTES)
        selection = Selection.parse(self.workspace, arguments.get("path"), arguments.get("include"))
        flags = [*_FLAGS, "--regexp", arguments["pattern"]]
        return self._prepared(selection.path, partial(_grep, selection, flags))


def _grep(selection: Selection, flags: list[str], spool: Spool, stop: Stop) -> Outcome:
    ripgrep = Ripgrep(stop)
    with Search(selection, ripgrep) as search:
        if os.path.isdir(selection.path.path):
            lines = _in_folder(search, ripgrep, flags)
        else:
            lines = _in_file(selection.path, ripgrep, flags)
        with closing(lines):
            return report(lines, "No matches.", ripgrep, spool)


def _in_file(location: Location, ripgrep: Ripgrep, flags: list[str]) -> Lines:
    name = os.fsencode(str(location))
    with location.parent() as parent, location.open_file(parent) as file:
        for match in _matches(file.fileno(), ripgrep, flags):
            yield _line(name, match)


def _in_folder(search: Search, ripgrep: Ripgrep, flags: list[str]) -> Lines:
    if not search.begin():
        return

    def walk(*more: str) -> Generator[Found]:
        with closing(search.run([*flags, *more], b"\n")) as records:
            yield from _parse(records)

    found = in_order(walk, _SORTED_IN_MEMORY, f"--max-count={_SORTED_IN_MEMORY}")
    for folder, prefix, results in search.by_folder(found):
        for name, matches in groupby(results, itemgetter(0)):
            try:
                file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            except OSError:
                ripgrep.missed_files = True
                continue
            try:
                for match in _confirmed(file, map(itemgetter(1), matches), ripgrep, flags):
                    yield _line(prefix + name, match)
            finally:
                os.close(file)


def _confirmed(file: int, matches: Iterable[bytes], ripgrep: Ripgrep, flags: list[str]) -> Lines:
    """Pass the matches that `file` holds. If it has changed, or is UTF-16, search it anew."""
    if not stat.S_ISREG(os.fstat(file).st_mode):
        return
    for passed, match in enumerate(matches):
        if match:
            _, offset, text = match.removesuffix(_CUT_MARK).split(b":", 2)
            # Ripgrep's offsets leave out a BOM.
            if text not in os.pread(file, len(codecs.BOM_UTF8) + len(text), int(offset)):
                yield from islice(_matches(file, ripgrep, flags), passed, None)
                return
        yield match


def _matches(file: int, ripgrep: Ripgrep, flags: list[str]) -> Lines:
    with closing(ripgrep.records([*flags, "-"], b"\n", stdin=file)) as records:
        yield from map(itemgetter(1), _parse(records))


def _line(path: bytes, match: bytes) -> bytes:
    if not match:
        return path + b": binary file matches"
    number, _, text = match.split(b":", 2)
    return b":".join([path, number, text])


def _parse(records: Iterable[bytes]) -> Iterator[Found]:
    """Each path with its `line:offset:text`, or with nothing for a match in binary data."""
    unended = b""  # The start of a path that has a line break in it.
    for record in records:
        path, nul, text = record.partition(b"\0")
        if nul:
            yield unended + path, text.removesuffix(b"\r")
        elif binary := _BINARY.search(record.removesuffix(b"\r")):
            yield unended + record[: binary.start()], b""
        else:
            unended += record + b"\n"
            continue
        unended = b""
