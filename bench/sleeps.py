"""Real shell commands, beside their critical path."""

import asyncio
import tempfile
from functools import partial
from typing import Any

from bench.timing import header, medians_ms, ms, row
from toolwave.client import Dispatcher

SLEEP = {"tool": "bash", "arguments": {"command": "sleep 1"}}
BATCHES: list[tuple[str, int, dict[str, Any]]] = [
    ("eight `sleep 1`", 1000, {"steps": [SLEEP] * 8}),
    ("the same, `maxParallel` 4", 2000, {"steps": [SLEEP] * 8, "maxParallel": 4}),
    ("a chain of three", 3000, {"steps": [SLEEP, SLEEP | {"after": 0}, SLEEP | {"after": 1}]}),
]


async def measure(workspace: str) -> None:
    header("batch", "critical path", "toolwave", "over")
    async with Dispatcher(workspace=workspace, allow="shell") as dispatcher:

        async def run(batch: dict[str, Any]) -> None:
            assert (await dispatcher.run_tools(batch))["ok"]

        for name, path_ms, batch in BATCHES:
            took = (await medians_ms({name: partial(run, batch)}, 3))[name]
            row([name, ms(path_ms), ms(took), f"{took / path_ms - 1:.1%}"])


def main() -> None:
    with tempfile.TemporaryDirectory() as workspace:
        asyncio.run(measure(workspace))
