"""What a batch's commands share and leave behind: a temporary folder, and background processes."""

import asyncio
import logging
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from toolwave.dispatcher.builtin.shell.launch import Launch
from toolwave.dispatcher.tool import BatchScope

logger = logging.getLogger(__name__)


class Leftovers:
    def __init__(self) -> None:
        self.temp = Path(tempfile.mkdtemp(prefix="toolwave-")).resolve()
        self._launches: set[Launch] = set()

    @classmethod
    def of(cls, scope: BatchScope) -> Self:
        leftovers: Self | None = scope.state.get(cls)
        if leftovers is None:
            leftovers = scope.state[cls] = cls()
            scope.push_async_callback(leftovers._clear)
        return leftovers

    def add(self, launch: Launch) -> None:
        self._launches.add(launch)
        launch.gone.add_done_callback(lambda _: self._launches.discard(launch))

    async def _clear(self) -> None:
        for launch in self._launches:
            launch.stop()
        try:
            if self._launches:
                await asyncio.wait([launch.gone for launch in self._launches])
        finally:
            try:
                self.temp.rmdir()  # Most are empty, and not worth a thread.
            except OSError:
                await asyncio.shield(asyncio.to_thread(_remove, self.temp))


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    # Some programs, such as Go with its module cache, leave folders that can't be written.
    with suppress(OSError):
        _unlock(folder)
        for parent, names, _ in os.walk(folder):
            for name in names:
                _unlock(Path(parent, name))
    try:
        shutil.rmtree(folder)
    except OSError as error:
        logger.warning("could not remove %s (%s); remove it by hand", folder, error)


def _unlock(folder: Path) -> None:
    if not folder.is_symlink():
        folder.chmod(stat.S_IRWXU)
