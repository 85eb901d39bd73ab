"""Replaces a file in one step, one writer at a time."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.builtin.files.workspace import Location
from toolwave.dispatcher.tool import ToolFailure

TEMPORARY_GLOB = ".toolwave-*.tmp"

_CHUNK_BYTES = 2**22
_FIRST_WAIT_S = 0.0002
_LONGEST_WAIT_S = 0.01


@contextmanager
def locked_parent(location: Location, stop: Stop, *, create: bool = False) -> Iterator[int]:
    """A descriptor of the file's folder, locked against every other write and edit in it.

    A lock on the file would not do: it may not exist yet, and each write replaces it.
    """
    with location.parent(create=create) as entered:
        parent = os.open(".", os.O_RDONLY, dir_fd=entered)
    try:
        wait_s = _FIRST_WAIT_S
        while True:
            stop.check()
            # A blocking flock could not be cancelled.
            with suppress(BlockingIOError):
                fcntl.flock(parent, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            stop.wait(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
        try:
            yield parent
        finally:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            fcntl.flock(parent, fcntl.LOCK_UN)
    finally:
        os.close(parent)


def replace_file(location: Location, parent: int, data: bytes, stop: Stop) -> bool:
    """Give the file exactly `data`, or leave it as it was. Return whether it existed."""
    try:
        old = location.stat_file(parent)
    except FileNotFoundError:
        old = None
    # A rename asks only for the right to write the folder.
    if old and not os.access(location.name, os.W_OK, dir_fd=parent, effective_ids=True):
        raise ToolFailure(f'"{location}" is read-only; make it writable first, or use another path')

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600 if old else 0o666, dir_fd=parent)

    temporary = TEMPORARY_GLOB.replace("*", os.urandom(8).hex())
    try:
        with open(temporary, "xb", opener=opener) as file:
            for start in range(0, len(data), _CHUNK_BYTES):
                stop.check()
                file.write(memoryview(data)[start : start + _CHUNK_BYTES])
            file.flush()
            if old:
                _inherit(file.fileno(), old)
        stop.check()
        os.replace(temporary, location.name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise
    return old is not None


def utf8(text: str, argument: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ToolFailure(
            f"{argument} has half of a surrogate pair at character {error.start}, which no file "
            "can store; send the whole character",
            started=False,
        ) from None


def _inherit(descriptor: int, old: os.stat_result) -> None:
    mode = stat.S_IMODE(old.st_mode)
    # Apart, because a user who may not keep the owner may still keep the group.
    for owner, set_id in ((-1, old.st_gid), stat.S_ISGID), ((old.st_uid, -1), stat.S_ISUID):
        try:
            os.fchown(descriptor, *owner)
        except OSError:
            mode &= ~set_id
    # File systems without modes, such as FAT, refuse this.
    with suppress(PermissionError):
        os.fchmod(descriptor, mode)
