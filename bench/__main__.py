"""python -m bench [NAME...] prints the benchmarks' tables, and writes them into the docs."""

import contextlib
import importlib
import io
import os
import re
import sys
import tempfile

from bench.chart import draw
from tests.processes import ROOT

NAMES = ["tasks", "turns", "workspace", "sleeps", "fanout", "adapters", "scheduler", "priority"]
NAMES += ["load", "startup", "proxy", "planning", "compaction", "compaction_llama", "predictor"]


class Echo(io.StringIO):
    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def run(name: str) -> None:
    print(f"\n## {name}")
    with contextlib.redirect_stdout(Echo()) as tables:
        importlib.import_module(f"bench.{name}").main()
    for page in (ROOT / "docs").glob("*.md"):
        parts = re.split(f"(?s)(?<=<!-- bench {name} -->).*?(?=<!-- end -->)", page.read_text())
        page.write_text(f"\n\n{tables.getvalue().strip()}\n\n".join(parts))


chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
with tempfile.TemporaryDirectory() as state:
    os.environ |= {"TOOLWAVE_STATE_DIR": state, "GRPC_ENABLE_FORK_SUPPORT": "0"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for each in chosen:
        run(each)
draw((ROOT / "docs/performance.md").read_text(), ROOT / "docs/images/ratios.png")
