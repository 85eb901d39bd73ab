import asyncio
import errno
import fcntl
import os
import stat
import sys
import threading
from typing import Any

import pytest

from tests.files.calls import Files, run
from toolwave.dispatcher.builtin.files import Write
from toolwave.dispatcher.tool import ToolFailure


@pytest.mark.parametrize("content", ["", '{"k": 1}', "\ufeffa\r\nb\n\0😀"])
async def test_write_stores_exactly_its_text(files: Files, content: str) -> None:
    assert "Created a/b/c" in await files.write("a/b/c", "longer than what follows")
    assert "Overwrote a/b/c" in await files.write("a/b/c", content)
    assert (files.root / "a/b/c").read_bytes() == content.encode()
    assert os.listdir(files.root / "a/b") == ["c"]


async def test_sixty_megabytes(files: Files) -> None:
    filler = "0123456789" * 6_000_000
    await files.write("a", filler + "old")
    await files.edit("a")
    assert (files.root / "a").read_text() == filler + "new"


async def test_half_a_surrogate_pair_changes_nothing(files: Files) -> None:
    with pytest.raises(ToolFailure, match="surrogate") as failure:
        await run(Write(files.workspace).prepare({"file_path": "d/a", "content": "\ud83d"}))
    assert not failure.value.started
    assert not os.listdir(files.root)


async def test_new_files_honour_the_umask(files: Files) -> None:
    before = os.umask(0o027)
    try:
        await files.write("d/a")
    finally:
        os.umask(before)
    assert [stat.S_IMODE((files.root / n).stat().st_mode) for n in ("d", "d/a")] == [0o750, 0o640]


@pytest.mark.parametrize("change", [Files.write, Files.edit])
class TestWriteAndEdit:
    async def test_mode_owner_and_links_survive(self, files: Files, change: Any) -> None:
        files.make({"real": "old"})
        real = files.root / "real"
        (files.root / "link").symlink_to("real")
        if os.geteuid() == 0:
            os.chown(real, 1234, 5678)
        real.chmod(0o4751)
        before = real.stat()
        await change(files, "link")
        after = real.stat()
        assert (files.root / "link").is_symlink()
        assert real.read_text() == "new"
        assert after.st_mode == before.st_mode
        assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)

    async def test_a_read_only_file_yields_only_to_root(self, files: Files, change: Any) -> None:
        files.make({"a": "old"})
        (files.root / "a").chmod(0o444)
        if os.access(files.root / "a", os.W_OK):
            await change(files, "a")
            assert await files.read("a") == "new"
        else:
            with pytest.raises(ToolFailure, match="read-only"):
                await change(files, "a")
            assert await files.read("a") == "old"

    async def test_a_failure_leaves_the_old_file_alone(
        self, files: Files, change: Any, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        def full(*_: object, **__: object) -> None:
            raise OSError(errno.ENOSPC, "No space left on device")

        files.make({"a": "old"})
        monkeypatch.setattr(os, "replace", full)
        with pytest.raises(ToolFailure, match="free some space"):
            await change(files, "a")
        assert os.listdir(files.root) == ["a"]
        assert await files.read("a") == "old"

    async def test_a_wait_for_the_lock_can_be_cancelled(self, files: Files, change: Any) -> None:
        files.make({"a": "old"})
        folder = os.open(files.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(change(files, "a"), 0.05)
        finally:
            os.close(folder)
        assert await files.read("a") == "old"

    async def test_a_change_in_flight_is_unseen_and_outlasts_a_late_cancel(
        self, files: Files, change: Any, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        arrived, proceed, replace = threading.Event(), threading.Event(), os.replace

        def slow_replace(*names: str, **folders: int) -> None:
            arrived.set()
            proceed.wait(30)
            replace(*names, **folders)

        files.make({"a": "old"})
        monkeypatch.setattr(os, "replace", slow_replace)
        task = asyncio.create_task(change(files, "a"))
        await asyncio.to_thread(arrived.wait, 30)
        task.cancel()
        assert len(os.listdir(files.root)) == 2
        assert await files.glob("*") == await files.glob("{a,.*}") == ["a"]
        assert await files.grep("old|new") == ["a:1:old"]
        assert not task.done()
        proceed.set()
        assert await task
        assert await files.read("a") == "new"


_EDITOR = """
import asyncio, pathlib, sys
from toolwave.dispatcher.builtin.files import Edit, Workspace
from toolwave.dispatcher.tool import BatchScope, Spool

async def main():
    edit = Edit(Workspace(pathlib.Path(sys.argv[1])))
    arguments = {"file_path": "a", "old_string": "|", "new_string": "x|"}
    print(flush=True)
    sys.stdin.read()
    await asyncio.gather(*(edit.prepare(arguments).run(Spool(), BatchScope()) for _ in range(50)))

asyncio.run(main())
"""


async def test_concurrent_edits_from_tasks_and_processes_all_land(files: Files) -> None:
    files.make({"a": "|"})
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _EDITOR, files.root, stdin=pipe, stdout=pipe
    )
    assert child.stdout
    await child.stdout.readline()
    await asyncio.gather(child.communicate(b""), *(files.edit("a", "|", "y|") for _ in range(50)))
    assert sorted(await files.read("a")) == sorted("xy" * 50 + "|")
    assert os.listdir(files.root) == ["a"]
