"""Where a command may read and write. The launcher has the kernel enforce it."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

_SYSTEM_PATHS = (
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/nix/store", "/opt", "/proc", "/sbin", "/sys",
    "/usr", "/dev/random", "/dev/urandom", "/dev/zero",
    "/etc/resolv.conf",  # Often a symlink into /run.
)  # fmt: skip

_DENIED = re.compile(rb"permission denied(?! \(publickey)|EACCES", re.IGNORECASE)
_NOT_EXECUTABLE = 126


class Confinement:
    def __init__(self, workspace: Path, writable: Sequence[Path], *, confine_reads: bool) -> None:
        # Resolved once: the launcher follows no symlink, since a command could have planted it.
        self._folders = [str(workspace), *map(os.path.realpath, writable)]
        self._confine_reads = confine_reads

    def launcher_options(self, temp: Path, *, read_only: bool) -> list[str]:
        write = [str(temp), os.devnull, *([] if read_only else self._folders)]
        read = [*self._folders, *_system_paths()] if self._confine_reads else ["/"]
        return [*(f"--write={path}" for path in write), *(f"--read={path}" for path in read)]

    def lets_read(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(map(real.is_relative_to, (*self._folders, *_system_paths())))

    def hint(self, exit_code: int, output_tail: bytes, *, read_only: bool) -> str | None:
        """A line for a failed command that probably ran into the confinement."""
        if not _DENIED.search(output_tail):
            return None
        if self._confine_reads:
            limit = (
                "can read only the workspace, $TMPDIR and system folders, and write the first two"
            )
        elif read_only or exit_code == _NOT_EXECUTABLE:
            return None
        else:
            limit = "can write only in the workspace and $TMPDIR"
        return f"[hint: commands {limit}; the user can add a folder with --writable DIR]"


@cache
def _system_paths() -> list[str]:
    return sorted({os.path.realpath(path) for path in _SYSTEM_PATHS if os.path.exists(path)})
