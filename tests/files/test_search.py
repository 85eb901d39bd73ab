import asyncio
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pytest
import uvloop

from tests.files.calls import Files
from toolwave.dispatcher.builtin.files import glob as glob_tool
from toolwave.dispatcher.builtin.files import grep, search
from toolwave.dispatcher.builtin.files.ripgrep import Ripgrep
from toolwave.dispatcher.tool import InvalidCall, ToolFailure

NO_FILES = ["No files match (ignored files are skipped)."]


def hits(*names: str) -> dict[str, str | bytes]:
    return dict.fromkeys(names, "hit\n")


async def seen(files: Files, glob: str = "*", path: str | None = None) -> list[str]:
    """The files that glob lists, which must be those that grep searches."""
    listed = await files.glob(glob, path=path)
    searched = await files.grep("^hit$", include=glob, path=path)
    if listed == NO_FILES:
        assert searched == ["No matches."]
        return []
    listed = [name for name in listed if not name.endswith(".gitignore")]
    assert searched == [f"{name}:1:hit" for name in listed]
    return listed


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("*.py", None, [".hidden/d.py", "a.py", "src/b.py", "src/deep/c.py"]),
        ("./*.py", None, ["a.py"]),
        ("src/*.py", None, ["src/b.py"]),
        ("src/**/*.py", "", ["src/b.py", "src/deep/c.py"]),
        ("{root}/src/*.{py,ts}", None, ["src/b.py", "src/b.ts"]),
        ("*/deep/*", None, ["src/deep/c.py"]),
        ("src/deep/", None, ["src/deep/c.py"]),
        ("*.py", "src", ["src/b.py", "src/deep/c.py"]),
        ("!*.py", "src", ["src/b.ts"]),
        ("-*", None, ["--help/-x"]),
        ("*", "--help", ["--help/-x"]),
        ("#*", None, ["#note"]),
        (r"\[id\]/*", None, ["[id]/e"]),
        ("*", "[id]", ["[id]/e"]),
        ("*.rs", None, []),
        ("absent/*", None, []),
    ],
)
async def test_globs(files: Files, glob: str, path: str | None, expected: list[str]) -> None:
    files.make(hits("a.py", "src/b.py", "src/b.ts", "src/deep/c.py", ".hidden/d.py"))
    files.make(hits("--help/-x", "#note", "[id]/e", ".git/f.py"))
    assert await seen(files, glob.replace("{root}", str(files.root)), path) == expected


@pytest.mark.parametrize("repository", [True, False])
async def test_ignored_files_are_skipped_unless_their_folder_is_named(
    files: Files, repository: bool
) -> None:
    files.make({".gitignore": "deps/\ndist/\n*.log\nout/*\n", "venv/.gitignore": "*"})
    files.make(hits("src/a", "src/b.log", "src/dist/c", "deps/p/d", "deps/p/dist/e"))
    files.make(hits("out/f", "venv/g", *([".git/h"] if repository else [])))
    for glob in "*", "**/*", "?*", "src/**", "{src,deps}/**":
        assert await seen(files, glob) == ["src/a"]
    assert await seen(files, "*.log") == []
    assert await seen(files, path="src") == ["src/a"]
    assert await seen(files, path="deps/p") == ["deps/p/d", "deps/p/dist/e"]
    assert await seen(files, "deps/**/e") == ["deps/p/dist/e"]
    assert await seen(files, path="out") == ["out/f"]
    assert await seen(files, path="venv") == ["venv/g"]
    assert await files.grep("hit", path="src/b.log") == ["src/b.log:1:hit"]


@pytest.mark.parametrize(
    "name", ["*.py", "?*", "a.py", "*.{py,ts}", "{a,b}*", ".*", "é+,-", "é+-x", "a.", "*e", "[ab]*"]
)
@pytest.mark.parametrize("depth", ["", "./", "**/", "src/", "src/**/"])
async def test_a_glob_of_names_finds_what_any_other_would(
    files: Files, name: str, depth: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    files.make({".gitignore": "b.*\n!b.ts\ndist/\n"})
    folders = ["", "src/", "src/deep/", "dist/", "a.py.d/", ".d/"]
    files.make(
        hits(
            *(f + n for f in folders for n in ("a.py", "b.py", "b.ts", ".e", "é+,-", "a.", "é+-x"))
        )
    )
    found = await seen(files, depth + name)
    assert found
    monkeypatch.setattr(search, "_BY_NAME", re.compile("(?!)"))
    assert await seen(files, depth + name) == found


async def test_a_workspace_that_an_outer_repository_ignores_is_searched(files: Files) -> None:
    files.make({".git/HEAD": "", ".gitignore": "*", "inner/a": "hit\n"})
    assert await seen(Files(files.root / "inner")) == ["a"]


async def test_links_and_pipes_are_passed_over(files: Files, outside: Path) -> None:
    (outside / "b").write_text("hit\n")
    files.make(hits("a"))
    (files.root / "folder").symlink_to(outside)
    (files.root / "file").symlink_to(outside / "b")
    os.mkfifo(files.root / "pipe")
    assert await seen(files) == await seen(files, "?*") == ["a"]
    for glob in "folder/*", "../*", f"{outside}/*":
        with pytest.raises(InvalidCall, match="outside"):
            await files.glob(glob)
    with pytest.raises(InvalidCall, match="leads out of"):
        await files.glob("../*", path="src")


@pytest.mark.parametrize("swapped_back", [True, False])
async def test_a_walk_that_a_swapped_link_led_outside_shows_nothing_from_there(
    files: Files, outside: Path, swapped_back: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    (outside / "secret name").write_text("old")
    link, records = files.root / "d", Ripgrep.records

    def lose_the_race(self: Ripgrep, flags: list[str], *more: Any, **named: Any) -> Iterator[bytes]:
        found = list(records(self, ["--follow", *flags], *more, **named))
        if swapped_back and link.is_symlink():
            link.unlink()
            files.make({"d/a.txt": "old inside"})
        yield from found

    files.make({".git/HEAD": ""})
    monkeypatch.setattr(Ripgrep, "records", lose_the_race)
    for find in partial(files.grep, "old"), partial(files.glob, "*"):
        link.symlink_to(outside)
        shown = "\n".join(await find())
        assert "secret" not in shown
        assert ("d/a.txt" in shown) == swapped_back
        shutil.rmtree(link) if swapped_back else link.unlink()


@pytest.mark.parametrize("name", ["state", "[s]{t,a}*?\\ é!# ", "st\udcffte"])
async def test_protected_files_are_never_seen(files: Files, name: str) -> None:
    files = Files(files.root, files.root / "d" / name, files.root / "d/toolwave.toml")
    files.make(hits(f"d/{name}/token", "d/toolwave.toml", "d/a", "toolwave.toml"))
    assert await seen(files) == await seen(files, "?*") == ["d/a", "toolwave.toml"]
    assert await seen(files, "token") == []
    files.make({".gitignore": "d"})
    assert await seen(files, path="d") == ["d/a"]


@pytest.mark.parametrize("sorted_in_memory", [2, 1000])
async def test_the_order_is_by_name_then_line(
    files: Files, sorted_in_memory: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    for tool in grep, glob_tool:
        monkeypatch.setattr(tool, "_SORTED_IN_MEMORY", sorted_in_memory)
    names = ["B", "a/z", "a-b", "a.b/c", *(f"m/{n:02}" for n in range(30)), "é"]
    files.make(dict.fromkeys(reversed(names), "hit\n" * 11))
    expected = [f"{name}:{line}:hit" for name in names for line in range(1, 12)]
    assert await files.grep("hit") == await files.grep("hit", include="?*") == expected
    assert await files.glob("*") == names


async def test_results_are_capped(files: Files, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(search, "MAX_RESULTS", 2)
    files.make(hits("a", "b"))
    assert await files.glob("*") == ["a", "b"]
    files.make(hits("c"))
    assert (await files.glob("*"))[2].startswith("[Stopped after 2 results")


async def test_odd_files(files: Files) -> None:
    files.make({"crlf": "hit\r\n", "utf16": "é hit".encode("utf-16"), "latin": b"\xe9 hit"})
    files.make({"binary": b"\0hit\n", "late": b"hit\n" + b"x\n" * 100_000 + b"\0", "n\nl": "hit"})
    assert await files.grep("hit$") == [
        "crlf:1:hit",
        "late:1:hit",
        "late: binary file matches",
        "latin:1:\ufffd hit",
        "n\\nl:1:hit",
        "utf16:1:é hit",
    ]
    assert await files.grep("hit", path="binary") == ["binary: binary file matches"]


async def test_long_lines_are_capped(files: Files) -> None:
    files.make({"a": "hit" + "x" * 1_000_000})
    (line,) = await files.grep("hit")
    assert line.startswith("a:1:hitxxx")
    assert len(line) < 600


async def test_patterns_stay_data_and_user_settings_are_unread(
    files: Files, outside: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (outside / "config").write_text("--ignore-case")
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(outside / "config"))
    files.make({"-": "--version\n--VERSION\n=x\n"})
    assert await files.grep("--version") == ["-:1:--version"]
    assert await files.grep("=x", path="-") == ["-:3:=x"]


async def test_bad_patterns_say_what_is_wrong(files: Files) -> None:
    for pattern, cause in ("(", "unclosed group"), ("(?=a)", "look-around"), ("a\nb", "line"):
        with pytest.raises(ToolFailure, match=cause):
            await files.grep(pattern)
    with pytest.raises(ToolFailure, match="unclosed"):
        await files.glob("{a")
    with pytest.raises(InvalidCall, match="NUL"):
        await files.grep("a\0")


async def test_unreadable_files_are_owned_up_to(files: Files) -> None:
    files.make(hits("a", "b"))
    (files.root / "b").chmod(0)
    first, second = await files.grep("hit")
    assert first == "a:1:hit"
    assert second == "b:1:hit" if os.access(files.root / "b", os.R_OK) else "not be read" in second


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
async def test_any_loop_in_any_thread_can_search_and_cancel(
    files: Files, new_loop: Callable[[], asyncio.AbstractEventLoop]
) -> None:
    async def search_then_cancel() -> None:
        files.make(hits("a"))
        assert await seen(files) == ["a"]
        # Sparse, so it takes no space, but ripgrep would read it for many minutes.
        os.truncate(files.root / "a", 2**40)
        before = set(psutil.Process().children())
        task = asyncio.create_task(files.grep("absent", path="a"))
        while not (started := set(psutil.Process().children()) - before):
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not any(process.is_running() for process in started)

    def in_own_loop() -> None:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(search_then_cancel())

    await asyncio.to_thread(in_own_loop)
