"""One dispatcher process under load: its memory, its batches a second, and a request id's cost.

LOAD_SECONDS sets how long the memory is watched. It needs `scripts/install-components.sh`.
"""

import asyncio
import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import psutil

from bench.timing import header, medians_ms, ms, row
from tests.components.valkey import Valkey
from tests.dispatcher.turns import chat
from tests.processes import Server
from toolwave.client import Dispatcher, tool

SECONDS = float(os.environ.get("LOAD_SECONDS", "60"))
STREAMS = 1000


@tool(reads="thing:{n}")
async def look(n: int) -> str:
    return "ok"


@tool(writes="thing:{n}")
async def change(n: int) -> str:
    return "ok"


async def streams(server: Server) -> None:
    process, done = psutil.Process(server.process.pid), 0
    turn = chat(*[("look", {"n": n}) for n in range(3)], ("change", {"n": 0}))

    async def work(client: Dispatcher, session: str) -> None:
        nonlocal done
        while True:
            assert len(await client.run_turn(turn, session=session)) == 5
            done += 1

    async with contextlib.AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(Dispatcher(server.address, tools=[look, change]))
            for _ in range(STREAMS)
        ]
        header(
            f"{STREAMS:,} streams and sessions",
            "memory",
            "batches a second",
            "for a core of its own",
        )
        row(["idle", f"{process.memory_info().rss / 1e6:.0f} MB", "", ""])
        tasks = [asyncio.create_task(work(client, f"s{n}")) for n, client in enumerate(clients)]
        for part in range(1, 6):
            before, began_s, cpu_s = done, time.monotonic(), sum(process.cpu_times()[:2])
            await asyncio.sleep(SECONDS / 5)
            rate = (done - before) / (time.monotonic() - began_s)
            per_core = (done - before) / (sum(process.cpu_times()[:2]) - cpu_s)
            memory = f"{process.memory_info().rss / 1e6:.0f} MB"
            row([f"after {SECONDS * part / 5:.0f} s", memory, f"{rate:,.0f}", f"{per_core:,.0f}"])
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def request_ids(store: str, server: Server) -> None:
    ids = map(str, itertools.count())
    read, write = chat(("look", {"n": 0})), chat(("change", {"n": 0}))
    async with Dispatcher(server.address, tools=[look, change]) as d:
        rivals = {
            "none": lambda: d.run_turn(read),
            "read": lambda: d.run_turn(read, request_id=next(ids)),
            "write": lambda: d.run_turn(write, request_id=next(ids)),
        }
        took = await medians_ms(rivals, 20, 50)
    row(
        [store, ms(took["none"]), ms(took["read"] - took["none"]), ms(took["write"] - took["read"])]
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Valkey(folder := Path(name)) as valkey:
        header("store", "one call", "a request_id adds", "a write's record adds")
        for store, flags in [("SQLite", ()), ("Valkey", ("--valkey-url", valkey.url))]:
            with Server(folder, "serve", "dispatcher", *flags) as server:
                asyncio.run(request_ids(store, server))
        with Server(folder, "serve", "dispatcher") as server:
            asyncio.run(streams(server))
