import os
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from tests.files.calls import Files, run
from toolwave.dispatcher.builtin.files import Edit, Glob, Grep, Read, Write
from toolwave.dispatcher.builtin.files.base import FileTool
from toolwave.dispatcher.builtin.files.workspace import Location
from toolwave.dispatcher.tool import Effect, InvalidCall, Prepared, ToolFailure

every_tool = pytest.mark.parametrize("tool", [Read, Write, Edit, Grep, Glob])


def prepare(tool: type[FileTool], files: Files, path: str) -> Prepared:
    values = {"file_path": path, "path": path, "content": "new"}
    values |= {"old_string": "old", "new_string": "new", "pattern": "*" if tool is Glob else "old"}
    properties = tool.spec.schema["properties"]
    return tool(files.workspace).prepare({k: v for k, v in values.items() if k in properties})


@every_tool
def test_every_spelling_of_a_path_is_one_resource(files: Files, tool: type[FileTool]) -> None:
    (files.root / "link").symlink_to("new")
    resource = (f"file:{files.root}/new/n",)
    expected = Effect(writes=resource) if tool in (Write, Edit) else Effect(reads=resource)
    for path in "new/n", "./new//n", "x/../new/n", "link/n", f"{files.root}/new/n":
        assert prepare(tool, files, path).effect == expected
    assert os.listdir(files.root) == ["link"]


@every_tool
def test_schemas_refuse_unknown_properties_and_take_null_for_optional_ones(
    tool: type[FileTool],
) -> None:
    schema = tool.spec.schema
    arguments = dict.fromkeys(schema["properties"]) | dict.fromkeys(schema["required"], "x")
    assert jsonschema_rs.is_valid(schema, arguments)
    assert not jsonschema_rs.is_valid(schema, arguments | {"other": 1})


@every_tool
def test_bad_paths_are_invalid(
    files: Files, outside: Path, tool: type[FileTool], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HOME", str(outside))
    (files.root / "out").symlink_to(outside)
    (files.root / "dangling").symlink_to(outside / "absent")
    (files.root / "loop").symlink_to("loop")
    causes = dict.fromkeys(
        ["..", "../work-other/a.txt", str(outside), "out/a.txt", "dangling", "~/a.txt"], "outside"
    )
    causes |= {"a\0b": "NUL", "n" * 256: "255 bytes", "n/" * 3000: "4,095", "\ud800": "Unicode"}
    causes |= {"loop": "loop", "loop/../out/a.txt": "loop|outside"}
    for path, cause in causes.items():
        with pytest.raises(InvalidCall, match=cause):
            prepare(tool, files, path)


@every_tool
def test_protected_paths_are_invalid(files: Files, tool: type[FileTool]) -> None:
    files = Files(files.root, files.root / "state")
    (files.root / "link").symlink_to("state/token")
    for path in "state", "state/token", "link":
        with pytest.raises(InvalidCall, match="own state"):
            prepare(tool, files, path)
    prepare(tool, files, "statement")


@every_tool
@pytest.mark.parametrize("target", ["../work-other", "other"])
@pytest.mark.usefixtures("outside")
async def test_a_path_that_now_leads_elsewhere_fails_unrun(
    files: Files, tool: type[FileTool], target: str
) -> None:
    files.make({"other/a.txt": "old"})
    prepared = prepare(tool, files, "d/a.txt")
    (files.root / "d").symlink_to(target)
    with pytest.raises(ToolFailure, match="leads elsewhere") as failure:
        await run(prepared)
    assert not failure.value.started


@every_tool
@pytest.mark.parametrize("swapped", ["folder", "last name"])
async def test_a_link_swapped_in_after_the_check_is_not_followed(
    files: Files, outside: Path, tool: type[FileTool], swapped: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    (outside / "sub").mkdir()
    name = "sub" if tool is Glob else "a.txt"
    confirm = Location.confirm

    def confirm_then_swap(location: Location) -> None:
        confirm(location)
        if swapped == "folder":
            (files.root / "d").symlink_to(outside)
        else:
            (files.root / "d").mkdir()
            (files.root / "d" / name).symlink_to(outside / name)

    monkeypatch.setattr(Location, "confirm", confirm_then_swap)
    with pytest.raises(ToolFailure):
        await run(prepare(tool, files, f"d/{name}"))
    assert (outside / "a.txt").read_text() == "old secret"


@every_tool
async def test_a_named_pipe_is_refused(files: Files, tool: type[FileTool]) -> None:
    os.mkfifo(files.root / "pipe")
    with pytest.raises(ToolFailure, match="not a folder" if tool is Glob else "named pipe"):
        await run(prepare(tool, files, "pipe"))


@pytest.mark.parametrize("tool", [Read, Write, Edit])
async def test_a_folder_is_not_a_file(files: Files, tool: type[FileTool]) -> None:
    files.make({"d/a.txt": "old"})
    for path in "d", ".":
        with pytest.raises(ToolFailure, match="is a folder"):
            await run(prepare(tool, files, path))
    with pytest.raises(InvalidCall, match="names a folder"):
        prepare(tool, files, "new/")
    with pytest.raises(ToolFailure, match="not a real folder"):
        await run(prepare(tool, files, "d/a.txt/b"))


@pytest.mark.parametrize("tool", [Read, Edit, Grep, Glob])
async def test_a_missing_path_fails(files: Files, tool: type[FileTool]) -> None:
    with pytest.raises(ToolFailure, match=r'"d/absent": No such file.*check the path'):
        await run(prepare(tool, files, "d/absent"))
    assert not os.listdir(files.root)


def test_importing_the_tools_loads_no_slow_library() -> None:
    script = (
        "import sys, toolwave.dispatcher.builtin.files, toolwave.dispatcher.builtin.web as web;"
        "web.WebFetch(['localhost']).prepare({'url': 'http://localhost/'});"
        "assert not {'aiohttp', 'html_to_markdown', 'imagesize'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
