"""Searches of 100,000 files, and one read, through each interface and beside their floors."""

import asyncio
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters

from bench.timing import header, ms, ratio, rounds_ms, row
from tests.components import installed
from tests.dispatcher.turns import read, steps
from tests.processes import TOOLWAVE, toolwave
from toolwave.client import Dispatcher
from toolwave.dispatcher.builtin.files.ripgrep import RIPGREP


def fill(folder: Path) -> None:
    for package in range(1000):
        (folder / f"p{package}").mkdir()
        for module in range(100):
            word = "needle" if module == 7 and package % 100 == 0 else "hay"
            (folder / f"p{package}/m{module}.py").write_text(
                f"def f():\n    return '{word}'\n" * 20
            )


async def measure(folder: Path) -> None:
    own = StdioServerParameters(command=TOOLWAVE, args=["mcp"], cwd=folder, env=dict(os.environ))
    reference = StdioServerParameters(
        command=str(installed("bin/mcp-server-filesystem")), args=[str(folder)]
    )

    def bare(*arguments: str) -> None:
        subprocess.run([RIPGREP, *arguments, "."], cwd=folder, capture_output=True, check=True)

    async with Dispatcher(workspace=folder) as d, Client(own) as mcp, Client(reference) as files:

        async def in_process(batch: dict[str, object]) -> None:
            assert (await d.run_tools(batch))["ok"]

        async def call(client: Client, name: str, arguments: dict[str, object]) -> None:
            assert not (await client.call_tool(name, arguments)).is_error

        async def reads(paths: list[str]) -> None:
            asked = ({"path": str(folder / path)} for path in paths)
            await asyncio.gather(*(call(files, "read_text_file", each) for each in asked))

        eight = [f"p{n}/m0.py" for n in range(8)]
        header("100,000 files", "floor or peer", "Python in process", "MCP", "`toolwave run`")
        for name, peer, theirs, batch, repeats in [
            ("grep", "bare ripgrep", partial(bare, "needle"), [("grep", {"pattern": "needle"})], 1),
            (
                "glob",
                "bare ripgrep",
                partial(bare, "--files", "-g", "m7.py"),
                [("glob", {"pattern": "**/m7.py"})],
                1,
            ),
            ("1 read", "reference MCP server", partial(reads, eight[:1]), [read(eight[0])], 3),
            ("8 reads", "reference MCP server", partial(reads, eight), list(map(read, eight)), 3),
        ]:
            given = steps(*batch)
            command = partial(toolwave, "run", "-", input=json.dumps(given), cwd=folder, check=True)
            rivals = {
                "peer": theirs,
                "in process": partial(in_process, given),
                "mcp": partial(call, mcp, "run_tools", given),
            }
            base, *took = (await rounds_ms(rivals, 7, repeats**3)).values()
            cells = (f"{ms(each)} ({ratio(base, each)})" for each in took)
            row([name, f"{ms(base)}, {peer}", *cells, ms((await rounds_ms({"": command}, 5))[""])])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        fill(folder := Path(name).resolve())
        asyncio.run(measure(folder))
