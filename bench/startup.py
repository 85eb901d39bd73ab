"""`toolwave run` on one read, start-up included."""

import asyncio
import json
import subprocess
import sys

from bench.timing import header, medians_ms, ms, row
from tests.dispatcher.turns import read, steps
from tests.processes import ROOT, toolwave


def main() -> None:
    batch = json.dumps(steps(read("LICENSE")))
    rivals = {
        "`toolwave run`": lambda: toolwave("run", "-", input=batch, cwd=ROOT, check=True),
        "`python -c 'import asyncio'`": lambda: subprocess.run(
            [sys.executable, "-c", "import asyncio"], check=True
        ),
    }
    header("command", "time")
    for name, took in asyncio.run(medians_ms(rivals, 11)).items():
        row([name, ms(took)])
