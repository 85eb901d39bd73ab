"""Batches whose tools count their own runs, while servers, clients and Valkey are killed.

CHAOS_BATCHES=10000 and CHAOS_SEED make the long version.
"""

import asyncio
import collections
import json
import os
import random
import subprocess
import sys

import pytest

from tests.processes import ROOT
from tests.production.chaos_client import batch_of, lines
from tests.production.relay import Relay

BATCHES = int(os.environ.get("CHAOS_BATCHES", "800"))
SEED = os.environ.get("CHAOS_SEED", "1")
BATCHES_A_FAULT = 80
FAULTS = ["server", "connection", "client", "connection", "valkey"]


@pytest.mark.components
@pytest.mark.timeout(120 + BATCHES / 5)
async def test_nothing_is_lost_and_nothing_runs_twice(start, folder, valkey):
    flags = (
        "--workspace",
        folder,
        "--allow",
        "shell",
        "--valkey-url",
        valkey.url,
        "--lease-ms",
        1500,
    )
    rng, faults = random.Random(SEED), collections.Counter()
    servers = [start("serve", "dispatcher", *flags) for _ in range(2)]

    def client(n):
        numbers = (BATCHES * n // 2, BATCHES * (n + 1) // 2)
        arguments = map(str, (relay.address, folder, SEED, *numbers))
        command = [sys.executable, "-m", "tests.production.chaos_client", *arguments]
        return subprocess.Popen(command, cwd=ROOT)

    async def strike(fault, n):
        faults[fault] += 1
        if fault == "server":
            servers[n].process.kill()
            servers[n] = await asyncio.to_thread(start, "serve", "dispatcher", *flags)
            relay.targets[n] = servers[n].address
        elif fault == "client":
            clients[n].kill()
            assert clients[n].wait() in (0, -9)
            clients[n] = client(n)
        elif fault == "valkey":
            valkey.kill()
            await asyncio.sleep(rng.choice([0, 0.3, 2]))
            await asyncio.to_thread(valkey.start)
        else:
            relay.drop()

    async with Relay(*(server.address for server in servers)) as relay:
        clients, due = [client(0), client(1)], []
        try:
            while any(each.poll() is None for each in clients):
                await asyncio.sleep(0.02)
                if len(lines(folder / "begun")) > (faults.total() + 1) * BATCHES_A_FAULT:
                    due = due or rng.sample(FAULTS, len(FAULTS))
                    await strike(due.pop(), rng.randrange(2))
            assert [each.returncode for each in clients] == [0, 0]
        finally:
            for each in clients:
                each.kill()
                each.wait()

    runs = collections.Counter(lines(folder / "tally"))
    assert [name for name, count in runs.items() if count > 1] == []
    answers = [json.loads(line) for line in lines(folder / "answered")]
    answered, statuses = dict(answers), collections.Counter()
    assert len(answered) == len(answers)
    # Only a batch with no id, whose client was killed, has nobody to answer.
    unanswered = set(range(BATCHES)) - answered.keys()
    assert not [number for number in unanswered if number % 2]
    assert len(unanswered) <= 8 * faults["client"]
    for number, results in answered.items():
        calls = batch_of(SEED, number)[0]
        for index, ((tool, _), (status, started, text)) in enumerate(
            zip(calls, results, strict=True)
        ):
            statuses[status] += 1
            if tool != "glob" and status != "unknown":
                assert runs[f"{number}.{index}"] == started, (number, results)
            if tool == "count" and status == "ok":
                assert text == f"{number}.{index}"
    print(f"seed {SEED}: {dict(faults)}, {dict(statuses)}, {len(unanswered)} unanswered")
    assert statuses["ok"] > 0.7 * statuses.total()
    assert set(faults) == set(FAULTS)
