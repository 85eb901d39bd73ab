import errno
import os
import tempfile
from pathlib import Path
from unittest import mock

import jsonschema_rs
import pytest

from tests.shell.harness import Batch, Result, processes_in
from toolwave.dispatcher.builtin.shell import Bash, launch
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Effect, InvalidCall, ToolFailure


def test_schema_and_effects(workspace: Path) -> None:
    tool = Bash(workspace)
    schema = jsonschema_rs.validator_for(tool.spec.schema)
    assert schema.is_valid({"command": "ls"})
    assert not schema.is_valid({"command": "ls", "cwd": "."})
    assert not schema.is_valid({"command": "ls", "timeoutMs": 0})
    assert tool.spec.effect.opaque
    assert tool.prepare({"command": "make"}).effect.opaque
    prepared = tool.prepare({"command": "ls", "timeoutMs": 5.0})
    assert prepared.effect == Effect(reads=("*",))
    assert repr(tool.time_limit_ms({"timeoutMs": 5.0})) == "5"


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("true", Result("")),
        ("", Result("")),
        ("echo 1; echo 2 >&2; echo 3 >/dev/stdout; echo 4 >/dev/stderr", Result("1\n2\n3\n4\n")),
        ("echo '[exit code: 1]'", Result("[exit code: 1]\n")),
        ("exit 3", Result("[exit code: 3]", False, 3)),
        ("echo a; exit 3", Result("a\n[exit code: 3]", False, 3)),
        ("printf a; exit 255", Result("a\n[exit code: 255]", False, 255)),
        ("printf a; kill -9 $$", Result("a\n[killed by signal 9 (SIGKILL)]", False, None)),
        ("kill -40 $$", Result("[killed by signal 40]", False, None)),
        ("kill 0", Result("[killed by signal 15 (SIGTERM)]", False, None)),
        (r"printf 'A\377\000B'", Result("A\ufffd\N{SYMBOL FOR NULL}B")),
        ("yes | head -1", Result("y\n")),
        ("cat", Result("")),
    ],
)
async def test_text_and_status(batch: Batch, command: str, result: Result) -> None:
    assert await batch.run(command) == result


async def test_a_command_is_no_option_of_bash(batch: Batch) -> None:
    assert (await batch.run("--version")).exit_code == 127


@pytest.mark.parametrize(
    "command",
    [
        "grep zzz a.txt",
        "grep zzz < a.txt 2>/dev/null",
        "cat a.txt | grep zzz",
        "cd sub && grep zzz ../a.txt",
        "(cd sub && grep -r zzz .) || grep zzz < a.txt",
        "echo looking; grep -q x a.txt && grep zzz a.txt",
        "grep -q zzz a.txt && echo found",
        "! grep x a.txt",
        "diff a.txt /dev/null",
        "test -f absent",
        "[ -f $HOME/absent/absent ]",
        "[[ -d a.txt ]]",
        "for f in *.txt; do grep zzz $f; done",
        "command -v absent-program",
    ],
)
async def test_a_search_that_says_no_has_not_failed(batch: Batch, command: str) -> None:
    result = await batch.run(command)
    assert (result.ok, result.exit_code) == (True, 1)
    assert result.text.splitlines()[-1] == "[exit code: 1]"


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("grep x absent", 2),
        ("false", 1),
        ("cat absent", 1),
        ("cd absent && grep x a.txt", 1),
        ("cd a.txt && grep x a.txt", 1),
        ("cd sub && grep x < a.txt", 1),
        ("cat absent && grep x a.txt", 1),
        ("false && cat a.txt 2>/dev/null | grep x", 1),
        ("grep x < absent", 1),
        ("grep x a.txt; false", 1),
        ("grep x a.txt && cat absent", 1),
        ("grep zzz a.txt || exit 1", 1),
        ("exit 1; grep x a.txt", 1),
        ("(false)\n(false) && grep x a.txt", 1),
        ("! echo a", 1),
        ("touch b; grep zzz a.txt", 1),
    ],
)
async def test_other_exits_fail(batch: Batch, command: str, code: int) -> None:
    result = await batch.run(command)
    assert (result.ok, result.exit_code) == (False, code)


async def test_long_output_is_whole(batch: Batch) -> None:
    result = await batch.run("seq 200000; echo BROKE >&2; exit 3")
    assert result.text.splitlines() == [*map(str, range(1, 200_001)), "BROKE", "[exit code: 3]"]
    emoji = "a" + "\N{WATER WAVE}" * 100_000
    assert (await batch.run("cat", stdin=emoji)).text == emoji


async def test_a_command_longer_than_an_argument_may_be(batch: Batch) -> None:
    result = await batch.run(f"cat; printf %s {'é' * 300_000} | wc -c; exit 4", stdin="in\n")
    assert result == Result("in\n600000\n[exit code: 4]", False, 4)


async def test_unread_stdin(batch: Batch) -> None:
    assert await batch.run("echo done", stdin="x" * 8_000_000) == Result("done\n")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"command": "echo \0"}, "`command` has a NUL"),
        ({"command": "echo \ud800"}, "surrogate"),
        ({"command": "ls", "workdir": "\0"}, "`workdir` has a NUL"),
    ],
)
def test_text_that_bash_cannot_take(batch: Batch, arguments: dict[str, str], problem: str) -> None:
    with pytest.raises(InvalidCall, match=problem):
        batch.tool.prepare(arguments)


async def test_workdir(batch: Batch, workspace: Path) -> None:
    assert (await batch.run("pwd")).text == f"{workspace}\n"
    for workdir in ("sub", str(workspace / "sub")):
        assert (await batch.run("pwd", workdir=workdir)).text == f"{workspace}/sub\n"


@pytest.mark.parametrize(
    ("workdir", "problem"),
    [
        ("absent", "not a folder"),
        ("a.txt", "not a folder"),
        ("x" * 5000, "not a"),
        ("..", "outside"),
    ],
    ids=lambda value: value[:12],
)
async def test_bad_workdir(batch: Batch, workdir: str, problem: str) -> None:
    with pytest.raises(ToolFailure, match=problem) as failure:
        await batch.run("pwd", workdir=workdir)
    assert not failure.value.started


async def test_workdir_is_checked_at_the_start(
    batch: Batch, workspace: Path, outside: Path, spool: Spool
) -> None:
    prepared = batch.tool.prepare({"command": "pwd", "workdir": "sub"})
    (workspace / "sub").rmdir()
    (workspace / "sub").symlink_to(outside)
    with pytest.raises(ToolFailure, match="outside the workspace"):
        await prepared.run(spool, batch.scope)


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("launcher", "reinstall"), ("bash", "bash is installed"), ("temp", "Could not start")],
)
async def test_spawn_failure(
    workspace: Path, monkeypatch: pytest.MonkeyPatch, missing: str, advice: str
) -> None:
    absent = workspace / "absent"
    if missing == "launcher":
        monkeypatch.setattr(launch, "LAUNCHER", absent / launch.LAUNCHER.name)
    elif missing == "bash":
        monkeypatch.setenv("PATH", str(absent))
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(absent))
    descriptors = os.listdir("/proc/self/fd")
    async with Batch(workspace) as batch:
        with pytest.raises(ToolFailure, match=advice) as failure:
            await batch.run("true")
    assert not failure.value.started
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


async def test_output_that_cannot_be_stored_stops_the_command(
    batch: Batch, workspace: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", full)
    with pytest.raises(ToolFailure, match="could not be stored"):
        await batch.run("seq 200000; sleep 60")
    assert not processes_in(workspace)
