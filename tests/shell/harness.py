"""Drives the tool as the dispatcher does."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from toolwave.dispatcher.builtin.shell import Bash
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import BatchScope, Outcome

ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    text: str
    ok: bool = True
    exit_code: int | None = 0


class Batch:
    def __init__(self, workspace: Path, **settings: Any) -> None:
        self.tool = Bash(workspace, **settings)
        self.scope = BatchScope()

    async def __aenter__(self) -> Batch:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.scope.aclose()

    def start(self, command: str, spool: Spool, **arguments: Any) -> asyncio.Future[Outcome]:
        prepared = self.tool.prepare({"command": command, **arguments})
        return asyncio.ensure_future(prepared.run(spool, self.scope))

    async def run(self, command: str, **arguments: Any) -> Result:
        with closing(Spool()) as spool:
            outcome = await self.start(command, spool, **arguments)
            assert outcome.output is spool
            return Result("".join(spool.chunks()), outcome.ok, outcome.exit_code)


def processes_in(folder: Path) -> list[psutil.Process]:
    """Finds a command's processes by their folder, wherever they were re-parented to."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder):
                found.append(process)
    return found


async def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


def dispatcher_process(
    workspace: Path, command: str, *, prelude: str = "", settings: str = "", **popen: Any
) -> subprocess.Popen[str]:
    """Runs one command from a process of its own, which prints the text or the refusal."""
    program = f"""
import asyncio, pathlib, sys
from tests.shell.harness import Batch
from toolwave.dispatcher.tool import ToolFailure
{prelude}
async def main():
    async with Batch(pathlib.Path(sys.argv[1]), {settings}) as batch:
        try:
            print((await batch.run(sys.argv[2])).text)
        except ToolFailure as failure:
            print(f"started={{failure.started}}", failure)
asyncio.run(main())
"""
    return subprocess.Popen(
        [sys.executable, "-c", program, workspace, command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        **popen,
    )
