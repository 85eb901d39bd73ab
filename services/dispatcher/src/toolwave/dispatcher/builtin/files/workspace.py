"""Decides where a path leads, and opens it so that it cannot lead anywhere else."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from toolwave.dispatcher.tool import InvalidCall, ToolFailure

_PATH_BYTES = 4095
_NAME_BYTES = 255
# O_PATH passes through a folder that may be entered but not listed.
_ENTER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass(frozen=True, slots=True)
class Workspace:
    """The folder that the file tools stay in. All its paths are already resolved."""

    root: Path
    protected: Sequence[Path] = ()
    """Files and folders that are out of reach even inside `root`."""

    def locate(self, given: str) -> Location:
        """Resolve a model's path, which need not exist, or raise `InvalidCall`."""
        if max(map(len, system_bytes(given, "the path", _PATH_BYTES).split(b"/"))) > _NAME_BYTES:
            raise InvalidCall(f"a name in the path is over {_NAME_BYTES} bytes; use a shorter one")
        # Taken literally, `~/x` would make a folder named `~`, which is dangerous to remove.
        expanded = os.path.expanduser(given) if given.partition("/")[0] == "~" else given
        joined = os.path.join(self.root, expanded)
        try:
            real = os.path.realpath(joined)
        except OSError, RecursionError:
            raise InvalidCall(
                f'the symbolic links in "{given}" cannot be followed; give the real path'
            ) from None
        if not _within(real, self.root):
            raise InvalidCall(
                f'"{given}" leads outside the workspace, {self.root}; use a path inside it'
            )
        if any(_within(real, protected) for protected in self.protected):
            raise InvalidCall(
                f'"{given}" holds toolwave\'s own state or settings, which tools may not touch; '
                "use another path"
            )
        try:
            os.stat(joined)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise InvalidCall(
                    f'"{given}" runs into a loop of symbolic links; give the real path'
                ) from None
        return Location(self, given, Path(real))


@dataclass(frozen=True)
class Location:
    """A place in the workspace, and the path by which a call named it."""

    workspace: Workspace
    given: str
    path: Path

    def __str__(self) -> str:
        return "/".join(self.parts) or "."

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """The names that lead here from the workspace's root."""
        return self.path.parts[len(self.workspace.root.parts) :]

    @property
    def name(self) -> str:
        """The entry of `parent()` that this is."""
        return self.parts[-1] if self.parts else "."

    def confirm(self) -> None:
        """Fail if the path has come to lead somewhere that the scheduler did not order."""
        with suppress(InvalidCall):
            if self.workspace.locate(self.given).path == self.path:
                return
        raise ToolFailure(
            f'"{self.given}" leads elsewhere than when this batch began, because a symbolic link '
            "changed; nothing was done, so check the path and send the call again",
            started=False,
        )

    @contextmanager
    def parent(self, *, create: bool = False) -> Iterator[int]:
        """A descriptor of the enclosing folder.

        A resolved path has no links, so one met on the way was swapped in, and is not followed.
        """
        folder = os.open(self.workspace.root, _ENTER)
        try:
            for name in self.parts[:-1]:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, _ENTER, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)

    @contextmanager
    def folder(self) -> Iterator[int]:
        """A descriptor of this folder."""
        with self.parent() as parent:
            folder = os.open(self.name, _ENTER, dir_fd=parent)
        try:
            yield folder
        finally:
            os.close(folder)

    def stat_file(self, parent: int) -> os.stat_result:
        return self._regular(os.stat(self.name, dir_fd=parent, follow_symlinks=False))

    @contextmanager
    def open_file(self, parent: int) -> Iterator[BinaryIO]:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)

        # Look first, because merely opening a device or a FIFO can have effects.
        self.stat_file(parent)
        with open(self.name, "rb", opener=opener) as file:
            self._regular(os.fstat(file.fileno()))
            yield file

    def _regular(self, status: os.stat_result) -> os.stat_result:
        if stat.S_ISDIR(status.st_mode):
            raise ToolFailure(f'"{self}" is a folder; name a file in it (glob lists them)')
        if not stat.S_ISREG(status.st_mode):
            kind = {
                stat.S_IFIFO: "named pipe",
                stat.S_IFSOCK: "socket",
                stat.S_IFLNK: "symbolic link",
            }.get(stat.S_IFMT(status.st_mode), "device")
            raise ToolFailure(f'"{self}" is a {kind}; name a regular file')
        return status


def _within(path: str, folder: Path) -> bool:
    """`Path.is_relative_to` builds every parent, which takes longer than reading a file."""
    return f"{path}/".startswith(f"{folder}".rstrip("/") + "/")


def system_bytes(text: str, what: str, max_bytes: int) -> bytes:
    """Encode a path or a program's argument, or raise `InvalidCall` if it cannot be one."""
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError:
        raise InvalidCall(f"{what} is not valid Unicode; remove the broken character") from None
    if b"\0" in encoded:
        raise InvalidCall(f"{what} holds a NUL character; remove it")
    if len(encoded) > max_bytes:
        raise InvalidCall(f"{what} is over {max_bytes:,} bytes; use a shorter one")
    return encoded
