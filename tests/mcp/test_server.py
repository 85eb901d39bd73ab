"""`toolwave mcp`, with the official SDK and real coding agents as its hosts."""

import asyncio
import json
import os
import subprocess

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from tests.components.agents import Codex, OpenCode
from tests.dispatcher.turns import bash, read, step, steps, write
from tests.mcp.test_mounts import until
from tests.processes import TOOLWAVE
from tests.scripted_model import Call, ScriptedModel, results


def host(folder, *flags, **options):
    arguments = ["mcp", *map(str, flags)]
    server = StdioServerParameters(
        command=TOOLWAVE, args=arguments, cwd=folder, env=dict(os.environ)
    )
    return Client(server, **options)


def answer(result):
    return json.loads(result.content[0].text)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_it_is_read_only_unless_allowed_more(folder, faulty, config, mode):
    (folder / "a").write_text("x" * 50_000)
    async with host(folder, "--mcp-config", config(f=faulty.stdio), mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["run_tools", "run_parallel", "read_output"]
        assert all(tool.annotations.read_only_hint for tool in tools.values())
        assert "- f__pid:" in tools["run_tools"].description
        assert "f__die" not in tools["run_tools"].description
        assert 6 <= len(client.instructions.splitlines()) <= 8

        batch = steps(read("a"), write("b", "1"), ("f__die", {}), ("f__picture", {}))
        result = await client.call_tool("run_tools", batch)
        first, second, third, _ = answer(result)["steps"]
        assert result.is_error
        assert "--allow write" in second["summary"]
        assert "--allow write" in third["summary"]
        assert result.content[1].data == "cG5n"
        handle = first["summary"].split('"handle":"')[1][:16]
        more = await client.call_tool("read_output", {"handle": handle, "offset": 49_990})
        assert more.content[0].text == "x" * 10

        assert "has no steps" in (await client.call_tool("run_tools", {})).content[0].text
        assert (await client.call_tool("read_output", {"handle": "batch-0"})).is_error
        with pytest.raises(MCPError, match="as a step"):
            await client.call_tool("read", {})
    assert not (folder / "b").exists()


async def test_progress_a_handle_and_a_cancel(folder):
    heard = []

    async def progress(done, total, message):
        heard.append((done, total, message))

    flags = ("--allow", "write,shell", "--mcp-wait-ms", 1500, "--no-policy")
    async with host(folder, *flags) as client:
        assert not client.instructions
        hints = (await client.list_tools()).tools[0].annotations
        assert (hints.read_only_hint, hints.destructive_hint) == (False, True)

        batch = steps(bash("echo quick"), bash("until test -e go; do sleep 0.05; done; echo slow"))
        early = answer(await client.call_tool("run_tools", batch, progress_callback=progress))
        assert [(s["status"], s["summary"]) for s in early["steps"]] == [
            ("ok", "quick\n"),
            ("running", ""),
        ]
        assert heard[-1][1] == 2
        assert heard[-1][2].startswith("until")
        (folder / "go").touch()
        while (
            late := answer(await client.call_tool("read_output", {"handle": early["handle"]}))
        ).get("running"):
            pass
        assert (late["ok"], late["steps"][1]["summary"]) == (True, "slow\n")

        batch = steps(bash("echo $$ > pid; exec sleep 60"), step(write("z", "1"), after=0))
        calling = asyncio.create_task(client.call_tool("run_tools", batch))
        await until(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
        calling.cancel()
        await until(lambda: not os.path.exists(f"/proc/{int((folder / 'pid').read_text())}"))
    assert not (folder / "z").exists()


async def test_sub_agents_and_a_changed_list(folder, faulty, config):
    changed = asyncio.Event()

    async def heard(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async with ScriptedModel(lambda _: "done") as model:
        flags = ("--agent-url", model.url, "--agent-model", "m", "--allow", "write")
        path = config(f=faulty.stdio)
        async with host(
            folder, *flags, "--mcp-config", path, mode="legacy", message_handler=heard
        ) as client:
            await client.list_tools()
            result = await client.call_tool("run_parallel", {"tasks": [{"prompt": "go"}]})
            assert answer(result)["steps"][0]["summary"] == "done"
            await client.call_tool("run_tools", steps(("f__grow", {})))
            await asyncio.wait_for(changed.wait(), 30)
            assert "f__grown" in (await client.list_tools()).tools[0].description


async def test_the_home_folder_is_no_workspace_by_default(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    async with host(folder) as client:
        result = answer(await client.call_tool("run_tools", steps(read("a"))))
    assert "--workspace DIR" in result["steps"][0]["summary"]


def test_it_ends_on_a_signal(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([TOOLWAVE, "mcp"], cwd=folder, **pipes) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["id"] == 1
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.components
@pytest.mark.parametrize("kind", [OpenCode, Codex])
async def test_a_real_host_runs_a_batch(kind, tmp_path, folder):
    batch = steps(write("a", "red"), step(bash("tr a-z A-Z < a"), after=0))
    arguments = ["mcp", "--allow", "write,shell"]
    if kind is OpenCode:
        config = {"mcp": {"toolwave": {"type": "local", "command": [TOOLWAVE, *arguments]}}}
        call = Call("toolwave_run_tools", batch)
    else:
        server = {
            "command": TOOLWAVE,
            "args": arguments,
            "required": True,
            "startup_timeout_sec": 60,
        }
        config = {"mcp_servers": {"toolwave": server}}
        call = Call("run_tools", batch, "mcp__toolwave")

    def script(seen):
        if done := results(seen):
            return f"It said {next(iter(done.values()))}"
        return call if b"run_tools" in seen.body else "A title"

    async with ScriptedModel(script) as model:
        said = await kind(tmp_path / "home", folder, model.url, config).ask("go")
    assert '"summary":"RED"' in said.replace(" ", "")
