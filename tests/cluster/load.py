"""Agents that send batches without pause, with tools that count their own runs."""

import asyncio
import contextlib
import itertools
from collections import Counter

from tests.dispatcher.turns import steps
from toolwave.client import Dispatcher, tool


class Load:
    def __init__(self):
        self.sent: list[str] = []
        self.failures: list[object] = []
        self.runs: Counter[str] = Counter()
        self.let_go = asyncio.Event()
        """Ends the batch named `held`."""
        self._stopping = False

    def calls_of(self, batch: str) -> list[str]:
        return [f"{batch}/{n}" for n in range(3)]

    @contextlib.asynccontextmanager
    async def running(self, address: str, agents: int):
        @tool(writes="account:{batch}")
        async def pay(batch: str, call: str) -> str:
            self.runs[call] += 1
            await (self.let_go.wait() if batch == "held" else asyncio.sleep(0.1))
            return call

        async def send(d, batch):
            self.sent.append(batch)
            calls = self.calls_of(batch)
            asked = steps(*(("pay", {"batch": batch, "call": call}) for call in calls))
            try:
                done = await d.run_batch(
                    steps=asked, call_timeout_ms=300_000, total_timeout_ms=300_000
                )
            except Exception as error:
                self.failures.append((batch, error))
                return
            if not done.ok or [result.text for result in done.calls] != calls:
                self.failures.append((batch, done))

        async def work(d, agent):
            for number in itertools.takewhile(lambda _: not self._stopping, itertools.count()):
                await send(d, f"{agent}.{number}")

        async with contextlib.AsyncExitStack() as stack:
            clients = [Dispatcher(address, tools=[pay]) for _ in range(agents)]
            for client in clients:
                await stack.enter_async_context(client)
            async with asyncio.TaskGroup() as group:
                group.create_task(send(clients[0], "held"))
                for agent, client in enumerate(clients):
                    group.create_task(work(client, agent))
                yield
                self._stopping = True
                self.let_go.set()
