"""A turn, from the model's reply to the messages to append, beside the fastest framework."""

import asyncio
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import grpc
from pydantic import BaseModel, Field

from bench.peers import PEERS, Case, Turn
from bench.proxy import listening
from bench.timing import Own, header, ms, ratio, rounds_ms, row
from tests.components import installed
from tests.dispatcher.turns import chat
from tests.processes import ROOT, Server
from toolwave.client import Dispatcher, tool

MEGABYTE = "ok " * 333_333
SIZES = [(1, 60), (8, 30), (64, 8), (1000, 2)]
"""Calls in a turn, and turns in a round."""


async def noop(n: int) -> str:
    """Do nothing."""
    return "ok"


def blocking(n: int) -> str:
    """Do nothing, in a thread."""
    return "ok"


async def take(text: str) -> str:
    """Take a text."""
    return "ok"


async def give(n: int) -> str:
    """Give a text."""
    return MEGABYTE


class Filter(BaseModel):
    field: str = Field(max_length=64, pattern="^[a-z_]+$")
    op: Literal["eq", "ne", "lt", "gt", "contains"]
    value: str | int | float | None = None


def searcher(n: int) -> Callable[..., Any]:
    async def search(
        query: str,
        filters: list[Filter],
        state: Literal["open", "closed"] = "open",
        limit: int = 20,
    ) -> str:
        """Search the records of one service."""
        return "ok"

    search.__name__ = f"search_{n}"
    return search


def repeated(function: Callable[..., Any], count: int) -> Case:
    return Case([function], [(function.__name__, {"n": n}) for n in range(count)])


def ours(dispatcher: Dispatcher, case: Case, sessions: int) -> Turn:
    reply, names = chat(*case.calls), itertools.cycle([f"s{n}" for n in range(sessions)] or [None])

    async def turn() -> Own:
        start = time.perf_counter()
        messages = await dispatcher.run_turn(reply, session=next(names))
        took = time.perf_counter() - start
        case.check([message["content"] for message in messages[1:]])
        return Own(took)

    return turn


async def program(command: list[Any], *arguments: object) -> Own:
    """It prints the milliseconds of each turn. The first half warm it up."""
    printed = await asyncio.to_thread(subprocess.check_output, [*command, *map(str, arguments)])
    times = json.loads(printed)
    return Own(statistics.median(times[len(times) // 2 :]) / 1000)


async def compare(
    name: str, case: Case, address: str, repeats: int, sessions: int = 0, **others: Turn
) -> None:
    tools = [tool(each, read_only=True) for each in case.functions]
    peers = {peer: make(case) for peer, make in PEERS.items()}
    trial = await rounds_ms(peers, 1, max(repeats // 5, 1))
    best = min(trial, key=trial.__getitem__)
    async with Dispatcher(tools=tools) as local, Dispatcher(address, tools=tools) as remote:
        rivals = {best: peers[best], "local": ours(local, case, sessions)}
        rivals["remote"] = ours(remote, case, sessions)
        for _ in range(sessions):
            await rivals["local"](), await rivals["remote"]()
        rivals |= {other: once(turn, repeats) for other, turn in others.items()}
        base, *took = (await rounds_ms(rivals, 7, repeats)).values()
    row([name, f"{ms(base)}, {best}", *(f"{ms(each)} ({ratio(base, each)})" for each in took)])


def once(turn: Turn, repeats: int) -> Turn:
    """For a program, which makes a round's repeats itself."""
    kept: list[Own] = []

    async def first_of_a_round() -> Own:
        if not kept:
            kept.extend([await turn()] * repeats)
        return kept.pop()

    return first_of_a_round


async def floor(bare: str) -> None:
    async with grpc.aio.insecure_channel(bare) as channel:
        stream = channel.stream_stream("/Echo")()

        async def two_trips() -> None:
            for _ in range(2):
                await stream.write(b"x")
                await stream.read()

        took = await rounds_ms({"": two_trips}, 7, 100)
    row(["floor: two round trips of bare `grpc.aio`", "", "", ms(took[""]), "", ""])


async def measure(folder: Path, bare: str) -> None:
    columns = ("fastest peer", "Python in process", "Python over gRPC")
    programs = {
        "Go": [installed("bin/go-turns")],
        "TypeScript": ["node", ROOT / "clients/typescript/build/test/turns.js"],
    }
    with Server(folder, "serve") as server:
        address = server.address
        header("no-op calls", *columns, *programs)
        for count, repeats in SIZES:
            others = {
                n: partial(program, c, address, count, 10 * repeats) for n, c in programs.items()
            }
            await compare(f"{count:,}", repeated(noop, count), address, repeats, 0, **others)
        await floor(bare)

        header("other inputs", *columns)
        search = {"query": "q", "filters": [{"field": "a", "op": "eq", "value": 1}] * 3}
        many = Case([searcher(n) for n in range(200)], [(f"search_{n}", search) for n in range(8)])
        await compare("8 calls, 200 tools with nested schemas", many, address, 5)
        await compare("8 sync calls", repeated(blocking, 8), address, 20)
        await compare("8 calls, 1,000 sessions in turn", repeated(noop, 8), address, 30, 1000)
        await compare("a 1 MB argument", Case([take], [("take", {"text": MEGABYTE})]), address, 5)
        await compare("a 1 MB output", repeated(give, 1), address, 5)

    with (
        mock.patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{bare}"),
        Server(folder, "serve") as server,
    ):
        header("with tracing on", *columns)
        for count, repeats in SIZES:
            await compare(f"{count:,}", repeated(noop, count), server.address, repeats)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, listening("bare_grpc") as bare:
        asyncio.run(measure(Path(folder), bare))
