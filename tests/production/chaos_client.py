"""One client of the fault test: chaos_client.py ADDRESS FOLDER SEED FIRST LAST.

Started again after a kill, it resends the unanswered batches that have a request id.
"""

import asyncio
import json
import os
import random
import sys
from pathlib import Path

from tests.dispatcher.turns import bash, chat, step
from toolwave.client import Dispatcher, ToolError, ToolwaveError, tool


def batch_of(seed, number):
    """Each call that has an effect adds its own name to the file `tally`."""
    rng, calls = random.Random(f"{seed} {number}"), []
    for index in range(rng.randint(1, 4)):
        name, chance = f"{number}.{index}", rng.random()
        if chance < 0.15:
            calls.append(bash(f"echo {name} >> tally; sleep {rng.choice([0, 0, 0.05])}"))
        elif chance < 0.25:
            calls.append(("glob", {"pattern": "tally"}))
        else:
            arguments = {"name": name, "thing": rng.choice("ab"), "fails": rng.random() < 0.05}
            calls.append(("count", arguments | {"ms": rng.choice([0, 0, 5, 30])}))
    given = {"turn": chat(*calls)} if rng.random() < 0.5 else {"steps": [step(c) for c in calls]}
    return calls, given | ({"request_id": f"{seed}-{number}"} if number % 2 else {})


def append(path, line):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


async def main(address, folder, seed, numbers):
    @tool(writes="thing:{thing}")
    async def count(name: str, thing: str, fails: bool, ms: int) -> str:
        append(folder / "tally", name)
        await asyncio.sleep(ms / 1000)
        if fails:
            raise ToolError(name)
        return name

    async def work():
        for number in todo:
            append(folder / "begun", number)
            while True:
                try:
                    result = await d.run_batch(**batch_of(seed, number)[1])
                    break
                except ToolwaveError as error:  # A refusal has changed nothing.
                    if error.reason not in ("UNAVAILABLE", "STORE_UNAVAILABLE"):
                        raise
                    await asyncio.sleep(0.1)
            outcome = [[call.status, call.started, call.text] for call in result.calls]
            append(folder / "answered", json.dumps([number, outcome]))

    over = {json.loads(line)[0] for line in lines(folder / "answered")}
    over |= {number for number in map(int, lines(folder / "begun")) if not number % 2}
    todo = iter([number for number in numbers if number not in over])
    d = Dispatcher(address, tools=[count], reconnect_s=120)
    while True:
        try:
            await d.__aenter__()
            break
        except ToolwaveError:
            await asyncio.sleep(0.1)
    await asyncio.gather(*(work() for _ in range(8)))
    await d.__aexit__()


if __name__ == "__main__":
    address, folder, seed, first, last = sys.argv[1:]
    asyncio.run(main(address, Path(folder), seed, range(int(first), int(last))))
