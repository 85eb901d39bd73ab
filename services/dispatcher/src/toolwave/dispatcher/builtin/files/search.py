"""Chooses the files that grep and glob look at, and reports what they find."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import groupby, islice

from toolwave.dispatcher.builtin.files.atomic import TEMPORARY_GLOB
from toolwave.dispatcher.builtin.files.ripgrep import PATTERN_BYTES, Ripgrep
from toolwave.dispatcher.builtin.files.workspace import Location, Workspace, system_bytes
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import InvalidCall, Outcome, ToolFailure

Found = tuple[bytes, bytes]
"""A file's path as ripgrep prints it, from `./`, and what it printed after that."""

MAX_RESULTS = 200_000

_LITERAL_FOLDERS = re.compile(r"(?!!)(?:[^*?\[{\\/]*/)*")
_EVERYTHING = ("**/*", "**/**", "/**", "/**/*")
_BY_NAME = re.compile(
    r"(?:(?P<anywhere>/?\*\*/)|/)(?P<name>(?!.*\*\*)[\w.*?+-]*(?:\w|\{\w+(?:,\w+)*\}))"
)
"""A glob that ripgrep can take as a type. No type matches a name that ends in a dot."""
_DETOUR_DEPTH = 4
_DETOUR_LETTERS = 6
_HAS_PROC = os.path.isdir("/proc/self/fd")


@dataclass(frozen=True, slots=True)
class Selection:
    """The files under `start` that match `glob`, within the `path` that the call gave."""

    path: Location
    start: Location
    glob: str | None

    @staticmethod
    def parse(workspace: Workspace, given: str | None, glob: str | None) -> Selection:
        path = workspace.locate(given or ".")
        if not glob:
            return Selection(path, path, None)
        system_bytes(glob, "the glob", PATTERN_BYTES)
        if glob.endswith("/"):
            glob += "**"
        # Leading folders count as named: they may be absolute or ignored, and narrow the walk.
        start = path
        if (literal := _LITERAL_FOLDERS.match(glob)) and literal[0]:
            start = workspace.locate(os.path.join(path.given, literal[0]))
            if not start.path.is_relative_to(path.path):
                raise InvalidCall(f'"{glob}" leads out of "{path}"; give a path that contains it')
            glob = "/" + glob[literal.end() :]
        elif "/" not in glob and not glob.startswith("!"):
            glob = "**/" + glob  # Otherwise a leading `#` would start a comment.
        return Selection(path, start, None if glob in _EVERYTHING else glob)


class Search(ExitStack):
    """One call's search of a folder. It owns the descriptors and processes that it opens."""

    def __init__(self, selection: Selection, ripgrep: Ripgrep) -> None:
        super().__init__()
        self._selection = selection
        self._ripgrep = ripgrep
        self._cwd = ""
        self._ignoring: list[str] = []
        self._may_be_ignored = False

    def begin(self) -> bool:
        """Open the folder. Return False if it is one that the glob names and there is none."""
        path, start = self._selection.path, self._selection.start
        try:
            self._enter(path)
        except NotADirectoryError:
            raise ToolFailure(f'"{path}" is not a folder; give a folder as the path') from None
        with suppress(FileNotFoundError, NotADirectoryError):
            self._cwd = self._enter(start)
            self._ignoring = self._ignore_flags()
            return True
        return False

    def run(self, arguments: Sequence[str], separator: bytes) -> Generator[bytes]:
        """Run ripgrep on the selected files. Pass what it finds through `by_folder`."""
        glob, choice = self._selection.glob, []
        if by_name := _BY_NAME.fullmatch(glob or ""):
            # Unlike a glob, a type gives way to the ignore rules.
            choice = [f"--type-add=wanted:{by_name['name']}", "--type=wanted"]
            choice += [] if by_name["anywhere"] else ["--max-depth=1"]
        elif glob:
            choice, self._may_be_ignored = [f"--glob={glob}"], True
        return self._walk([*arguments, *choice], separator)

    def by_folder(self, found: Iterable[Found]) -> Iterator[tuple[int, bytes, Iterator[Found]]]:
        """Group results in `path_order`: a folder's descriptor, its prefix to show, its results.

        Ripgrep opens by path, so a link swapped in during its walk can lead it outside. The caller
        shows only what it also finds through the descriptor.
        """
        start = self._selection.start
        kept = self._not_ignored(found) if self._may_be_ignored else found
        for inner, results in groupby(kept, lambda result: result[0].rpartition(b"/")[0]):
            folder = Location(start.workspace, start.given, start.path / os.fsdecode(inner))
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(folder.folder())
                except FileNotFoundError, NotADirectoryError:
                    continue
                prefix = os.fsencode("/".join([*folder.parts, ""]))
                yield descriptor, prefix, ((p[len(inner) + 1 :], text) for p, text in results)

    def _not_ignored(self, found: Iterable[Found]) -> Iterator[Found]:
        """Ripgrep lets a glob override ignore rules, so merge with a listing made without it."""
        listing = map(path_order, self._walk(["--files", "--sort=path"], b"\0"))
        listed = b""
        for result in found:
            wanted = path_order(result[0])
            while listed < wanted:
                listed = next(listing, b"\xff")
            if listed == wanted:
                yield result

    def _walk(self, arguments: Sequence[str], separator: bytes) -> Generator[bytes]:
        # The last glob to match wins, so the exclusions follow the caller's.
        flags = [*arguments, *self._ignoring, *_exclusions(self._selection.start), "."]
        return self.enter_context(closing(self._ripgrep.records(flags, separator, cwd=self._cwd)))

    def _enter(self, folder: Location) -> str:
        """A path to `folder` that, for a child process, no swapped link can redirect."""
        descriptor = self.enter_context(folder.folder())
        return f"/proc/self/fd/{descriptor}" if _HAS_PROC else str(folder.path)

    def _ignore_flags(self) -> list[str]:
        """Honour ignore files, unless they hide the whole folder that was asked for."""
        start = self._selection.start
        root = Location(start.workspace, ".", start.workspace.root)
        folders = (root.path, *root.path.parents)
        repository = next((path for path in folders if os.path.exists(path / ".git")), None)
        # In a repository, --no-require-git would also apply the rules from above its top.
        flags = [] if repository else ["--no-require-git"]
        if start.path == repository:
            return flags
        prefix = os.fsencode("/".join([".", *start.parts, ""]))
        probe = ["--files", "-j1", "--line-buffered", *flags, *_exclusions(root)]
        probe += [*_detours(start.parts), "."]
        with closing(self._ripgrep.records(probe, b"\0", cwd=self._enter(root))) as paths:
            visible = any(path.startswith(prefix) for path in paths)
        self._ripgrep.missed_files = False
        return flags if visible else ["--no-ignore"]


def path_order(path: bytes) -> bytes:
    """The key by which ripgrep's `--sort=path` orders files: name by name."""
    return path.replace(b"/", b"\0")


def in_order(walk: Callable[..., Generator[Found]], most: int, *unsorted: str) -> Iterable[Found]:
    """Ripgrep sorts only on one thread, so walk on all and sort here, unless `most` are found.

    `walk` takes more flags, and gets `unsorted` for the first try.
    """
    with closing(walk(*unsorted)) as results:
        found = list(islice(results, most))
    if len(found) < most:
        return sorted(found, key=lambda result: path_order(result[0]))
    return walk("--sort=path")


def report(lines: Iterator[bytes], nothing: str, ripgrep: Ripgrep, spool: Spool) -> Outcome:
    count = 0
    while group := list(islice(lines, min(500, MAX_RESULTS - count))):
        ripgrep.stop.check()
        spool.write_bytes(b"".join([line.replace(b"\n", rb"\n") + b"\n" for line in group]))
        count += len(group)
    if not count:
        spool.write(f"{nothing}\n")
    elif next(lines, None) is not None:
        spool.write(f"[Stopped after {MAX_RESULTS:,} results; narrow the pattern or the path.]\n")
    if ripgrep.missed_files:
        spool.write("[Some files or folders could not be read, and were left out.]\n")
    return Outcome(spool)


def _exclusions(folder: Location) -> list[str]:
    protected = (
        "/" + _escape(str(path.relative_to(folder.path)))
        for path in folder.workspace.protected
        if path.is_relative_to(folder.path)
    )
    return [f"--glob=!{glob}" for glob in (".git", TEMPORARY_GLOB, *protected)]


def _detours(parts: Sequence[str]) -> Iterator[str]:
    """Exclude most of what is not on the way to a folder, for speed.

    Including the folder instead would override the ignore rules that are being tested.
    """
    for depth, name in enumerate(parts[:_DETOUR_DEPTH]):
        for index, letter in enumerate(name[:_DETOUR_LETTERS]):
            if letter.isascii() and letter.isalnum():
                yield f"--glob=!/{_escape('/'.join([*parts[:depth], name[:index]]))}[!{letter}]*"


def _escape(path: str) -> str:
    """A glob for `path`. A glob must be UTF-8, so `?` stands in for each invalid byte."""
    return re.sub("[\udc80-\udcff]", "?", re.sub(r"[*?\[\]{}\\ ]", r"\\\g<0>", path))
