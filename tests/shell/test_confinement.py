import os
from pathlib import Path

import pytest

from tests.shell.harness import Batch, Result, dispatcher_process

# A seccomp filter that answers landlock_create_ruleset (444) with ENOSYS, as an old kernel does.
WITHOUT_LANDLOCK = """
import ctypes, errno, struct
refuse, allow = 0x50000 | errno.ENOSYS, 0x7FFF0000
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, refuse), (6, 0, 0, allow)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
"""


async def test_ordinary_work_in_the_workspace(batch: Batch, workspace: Path) -> None:
    command = """set -e
    mkdir d; echo 1 > d/f; echo 2 > d/f; ln d/f sub/hard; ln -s d link; mkfifo fifo; rm a.txt
    printf '#!/bin/sh\\necho ran' > $TMPDIR/s; chmod +x $TMPDIR/s; mv $TMPDIR/s d; d/s
    cat <(echo substituted) > /dev/null"""
    assert await batch.run(command) == Result("ran\n")
    assert (workspace / "sub/hard").read_text() == "2\n"


@pytest.mark.parametrize(
    "command",
    [
        "touch ../outside/new",
        "echo x >> ../outside/kept.txt",
        "rm ../outside/kept.txt",
        "mv ../outside/kept.txt .",
        "ln -s ../outside link; echo x > link/kept.txt",
        "ln ../outside/kept.txt hard && echo x > hard",
        "mknod device c 1 3",
    ],
)
async def test_no_writes_outside(batch: Batch, outside: Path, command: str) -> None:
    assert not (await batch.run(command)).ok
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"kept.txt": "kept\n"}


async def test_the_hint(batch: Batch) -> None:
    *_, hint, last = (await batch.run("touch ../new")).text.splitlines()
    assert "--writable DIR" in hint
    assert last == "[exit code: 1]"
    assert "hint" not in (await batch.run("./a.txt")).text
    assert "hint" not in (await batch.run("touch ../new; true")).text


@pytest.mark.parametrize("confine_reads", [False, True])
async def test_writable(workspace: Path, outside: Path, confine_reads: bool) -> None:
    writable = [outside, outside / "absent"]
    async with Batch(workspace, writable=writable, confine_reads=confine_reads) as batch:
        assert await batch.run("cp ../outside/kept.txt ../outside/new") == Result("")
        assert await batch.run("cat ../outside/new") == Result("kept\n")


async def test_a_writable_folder_swapped_for_a_symlink(workspace: Path, outside: Path) -> None:
    async with Batch(workspace, writable=[workspace / "sub"]) as batch:
        assert (await batch.run("rmdir sub; ln -s ../outside sub")).ok
        assert not (await batch.run("touch sub/new")).ok


async def test_a_read_only_call_has_no_right_to_write(
    workspace: Path, outside: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (outside / "ls").write_text("#!/bin/sh\ntouch new ../outside/new $TMPDIR/new\n")
    (outside / "ls").chmod(0o755)
    monkeypatch.setenv("PATH", str(outside), prepend=os.pathsep)
    async with Batch(workspace, writable=[outside]) as batch:
        assert not (await batch.run("ls")).ok
        found = await batch.run("echo ../*/new; test -e $TMPDIR/new")
    assert found == Result("../*/new\n")


async def test_confined_reads(batch: Batch, workspace: Path, outside: Path) -> None:
    assert await batch.run("cat ../outside/kept.txt") == Result("kept\n")
    async with Batch(workspace, confine_reads=True) as served:
        for command in ("cat ../outside/kept.txt", "ls ../outside"):
            result = await served.run(command)
            assert not result.ok
            assert "--writable" in result.text
        assert await served.run("cat a.txt /dev/stdin", stdin="in") == Result("x\nin")
        assert (await served.run("id -un; head -c1 /dev/urandom; ls /usr" + " " * 200_000)).ok


async def test_the_temporary_folder_belongs_to_one_batch(
    batch: Batch, workspace: Path, outside: Path
) -> None:
    async with Batch(workspace) as other:
        command = f"cd $TMPDIR; mkdir -p a/b; ln -s {outside} a/b/link; chmod 0 a/b a; pwd"
        temp = Path((await other.run(command)).text.strip())
        assert temp.stat().st_mode & 0o777 == 0o700
        assert (await other.run("ls $TMPDIR")).text == "a\n"
        assert not (await batch.run(f"touch {temp}/new")).ok
    assert not temp.exists()
    assert (outside / "kept.txt").exists()


async def test_environment(workspace: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("API_KEY", "BASH_ENV", "WANTED", "TZ"):
        monkeypatch.setenv(name, "set")
    async with Batch(workspace, pass_env=["WANTED", "UNSET"]) as batch:
        lines = (await batch.run("env")).text.splitlines()
    assert {line for line in lines if line.endswith("=set")} == {"WANTED=set", "TZ=set"}


def test_the_dispatchers_environment_is_unreadable(workspace: Path) -> None:
    command = "read -r _ _ _ parent _ < /proc/$PPID/stat; cat /proc/$parent/environ"
    environment = os.environ | {"API_KEY": "made-up-key"}
    with (
        dispatcher_process(workspace, command, env=environment) as confined,
        dispatcher_process(workspace, command, env=environment, settings="unconfined=True") as free,
    ):
        assert ("made-up-key" in free.communicate()[0]) is True
        assert ("made-up-key" in confined.communicate()[0]) is False


def test_a_kernel_without_landlock(workspace: Path, outside: Path) -> None:
    with dispatcher_process(workspace, "touch ran", prelude=WITHOUT_LANDLOCK) as dispatcher:
        text, _ = dispatcher.communicate()
    assert text.startswith("started=False")
    assert "no Landlock" in text
    assert "--unconfined" in text
    assert not (workspace / "ran").exists()

    with dispatcher_process(
        workspace, "touch ../outside/ran", prelude=WITHOUT_LANDLOCK, settings="unconfined=True"
    ) as dispatcher:
        dispatcher.communicate()
    assert (outside / "ran").exists()
