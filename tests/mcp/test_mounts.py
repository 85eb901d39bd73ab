"""MCP servers as sources of tools."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest

from tests.components import installed
from tests.dispatcher.turns import chat, read, statuses, step, steps, texts, write
from tests.processes import TOOLWAVE, toolwave
from tests.shell.harness import until
from toolwave.client import Dispatcher

each_transport = pytest.mark.parametrize("transport", ["stdio", "http"])


def call(name, **arguments):
    return f"f__{name}", arguments


def names(d):
    return [tool.name for tool in d.listing.tools]


@pytest.mark.parametrize("transport", ["stdio", "http", "resumable"])
async def test_f18_a_server_that_dies_is_not_called_again(
    faulty, config, folder, transport, monkeypatch
):
    monkeypatch.setenv("RESUMABLE", "1" * (transport == "resumable"))
    (folder / "a").write_text("x")
    path = config(f=faulty.stdio if transport == "stdio" else faulty.listen())
    async with Dispatcher(workspace=folder, mcp_config=path) as d:
        result = await d.run_batch(turn=chat(call("die"), read("a")))
        assert statuses(result) == ["unknown", "ok"]
        assert 'MCP server "f"' in texts(result)[0]
        assert "the outcome is unknown" in texts(result)[0]
        if transport != "stdio":
            [down] = (await d.run_batch(turn=chat(call("pid")))).calls
            assert (down.status, down.started) == ("failed", False)
            await asyncio.to_thread(faulty.listen)
        assert (await d.run_batch(turn=chat(call("pid")))).ok
    assert faulty.notes == ["died"]


@each_transport
async def test_f19_stuck_noisy_and_large_replies(faulty, config, transport):
    path = config(f=faulty.stdio if transport == "stdio" else faulty.listen())
    async with Dispatcher(mcp_config=path, effects={"f__slow": {"timeout_ms": 1000}}) as d:
        result = await d.run_batch(turn=chat(call("slow"), call("noisy"), call("large")))
        assert statuses(result) == ["timed_out", "ok", "ok"]
        assert (result.calls[2].chars, texts(result)[2][-3:]) == (2**20 + 3, "end")
        await until(lambda: faulty.notes == ["cancelled"])
        assert (await d.run_batch(turn=chat(call("pid")))).ok


@each_transport
async def test_a_server_that_died_while_idle_costs_no_call(faulty, config, transport):
    path = config(f=faulty.stdio if transport == "stdio" else faulty.listen())
    async with Dispatcher(mcp_config=path) as d:
        first = texts(await d.run_batch(turn=chat(call("pid"))))
        assert first == texts(await d.run_batch(turn=chat(call("pid"))))
        if transport == "stdio":
            psutil.Process(pid := int(first[0].split()[0])).kill()
            await until(lambda: not psutil.pid_exists(pid))
            await asyncio.sleep(0.1)
        else:
            await asyncio.to_thread(faulty.listen)
        result = await d.run_batch(turn=chat(call("pid")))
        assert result.ok
        assert texts(result) != first
    assert transport == "http" or not psutil.pid_exists(int(texts(result)[0].split()[0]))


async def test_names_pages_results_and_changes(connect, faulty, config, folder, monkeypatch):
    monkeypatch.setenv("KEPT", "secret")
    monkeypatch.setenv("PASSED", "yes")
    (folder / "a").write_text("built in")
    d = await connect(
        mcp_config=config(f=faulty.stdio | {"env": {"GIVEN": "${PASSED}"}}, g=faulty.stdio)
    )
    odd = [name for name in names(d) if name.startswith("f__odd")]
    assert len(odd) == 2
    assert {"f__fail", "g__fail"} < set(names(d))
    calls = [(odd[0], {}), (odd[1], {}), call("read"), read("a"), call("pid"), call("picture")]
    result = await d.run_batch(turn=chat(*calls, call("fail")))
    assert texts(result)[:4] == ["odd.name", "odd_name", "read", "built in"]
    assert texts(result)[4].endswith(" yes None")
    picture = result.calls[5]
    assert (picture.images[0].data, picture.structured_json) == (b"png", '{"size":3}')
    assert statuses(result)[6] == "failed"

    assert (await d.run_tools(steps(call("grow"))))["ok"]
    await until(lambda: "f__grown" in names(d))
    assert texts(await d.run_batch(steps=steps(call("grown")))) == ["grown"]


async def test_a_write_that_timed_out_blocks_what_conflicts(faulty, config, folder):
    effects = {"f__slow_write": {"writes": ["file:{path}"], "timeout_ms": 200}}
    path = config(f=faulty.stdio | {"cwd": str(folder)})
    settings = {"effects": effects, "stop_grace_ms": 100, "workspace": folder, "allow": "write"}
    async with Dispatcher(mcp_config=path, **settings) as d:
        batch = steps(call("slow_write", path="a"), write("a", "1"), write("b", "2"))
        result = await d.run_batch(steps=batch)
    assert statuses(result) == ["timed_out", "skipped", "ok"]


async def test_bad_entries_leave_the_rest_working(faulty, config, caplog):
    path = config(
        absent={"command": "no-such-program"},
        exits={"command": sys.executable, "args": ["-c", "raise SystemExit('no key')"]},
        empty={},
        wrong={"command": "x", "args": "a b"},
        unset={"command": "${NOT_SET_ANYWHERE}"},
        off={"command": "no-such-program", "disabled": True},
        itself={"command": TOOLWAVE, "args": ["mcp"]},
        f=faulty.stdio,
    )
    async with Dispatcher(mcp_config=path) as d:
        problems = "\n".join(d.listing.problems)
        result = await d.run_batch(steps=steps(("absent__x", {}), call("pid")))
    assert statuses(result) == ["invalid", "ok"]
    assert "No such file or directory" in texts(result)[0]
    assert len(problems.splitlines()) == 5
    for said in ("exits.log", "give it a `command`", "$.args", "NOT_SET_ANYWHERE"):
        assert said in problems
        assert said in caplog.text


async def test_a_server_that_hangs_at_its_start_is_tried_again(faulty, config, tmp_path):
    once = f'test -e {tmp_path}/hung && exec "$@"; touch {tmp_path}/hung; exec sleep 60'
    arguments = ["-c", once, "sh", faulty.stdio["command"], *faulty.stdio["args"]]
    path = config(f={"command": "sh", "args": arguments})
    async with Dispatcher(mcp_config=path, mcp_start_timeout_ms=1000) as d:
        await until(lambda: "f__pid" in names(d))


async def test_a_server_that_never_answers_holds_up_nothing_else(config):
    path = config(mute={"command": "sleep", "args": ["600"]})
    async with Dispatcher(mcp_config=path, mcp_start_timeout_ms=200) as d:
        assert "has not answered in 0.2 s" in d.listing.problems[0]
    assert not [child for child in psutil.Process().children() if child.name() == "sleep"]


@pytest.mark.parametrize(
    ("text", "said"), [('{"mcpServers": {,}}', "line 1, column"), ("[]", "lists no servers")]
)
def test_a_bad_file_is_named(tmp_path, folder, text, said):
    (tmp_path / "mcp.json").write_text(text)
    batch = json.dumps(steps(write("a", "1")))
    done = toolwave("run", "-", "--mcp-config", tmp_path / "mcp.json", input=batch, cwd=folder)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (0, True, False)


@pytest.mark.components
async def test_the_reference_servers(config, folder):
    subprocess.run(["git", "init", "-q", folder], check=True)
    path = config(
        fs={"command": str(installed("bin/mcp-server-filesystem")), "args": [str(folder)]},
        git={
            "command": str(installed("bin/mcp-server-git")),
            "env": {"PATH": str(installed("bin"))},
        },
    )
    file, repository = {"path": str(folder / "a.txt")}, {"repo_path": str(folder)}
    turn = chat(
        ("fs__write_file", file | {"content": "red green"}),
        ("fs__edit_file", file | {"edits": [{"oldText": "red", "newText": "RED"}]}),
        ("fs__edit_file", file | {"edits": [{"oldText": "green", "newText": "GREEN"}]}),
        ("fs__read_text_file", file),
        ("git__git_status", repository),
    )
    async with Dispatcher(mcp_config=path) as d:
        assert not d.listing.problems
        assert [call.wave for call in await d.plan(turn=turn)] == [0, 1, 2, 3, 3]
        result = await d.run_batch(turn=turn)
        assert result.ok, texts(result)
        assert texts(result)[3] == "RED GREEN"
        assert "a.txt" in texts(result)[4]
        content = {"$from": 0, "pointer": "/content"}
        copy = ("fs__write_file", {"path": str(folder / "b.txt"), "content": content})
        assert (await d.run_tools([step(("fs__read_text_file", file)), step(copy)]))["ok"]
    assert (folder / "b.txt").read_text() == "RED GREEN"
