"""The processor time to plan a compaction, as the history grows."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial

import msgspec

from bench.timing import header, ms, row
from tests.budget.histories import PATHS, Answer, document, rounds
from toolwave.budget.asking import Ask, with_body
from toolwave.budget.compaction.planning import Planner
from toolwave.budget.compaction.rewriting import rewritten
from toolwave.budget.costs import Aim
from toolwave.budget.dialects import dialect_for
from toolwave.budget.records import Rewrite
from toolwave.budget.routes import NamedRoute
from toolwave.common.settings import Route

SIZES = (250_000, 500_000, 1_000_000, 2_000_000, 4_000_000)
_AIM = Aim(100_000, 16_000, 800, drop_thinking=False)


def history(api: str, tokens: int, exchange_tokens: int) -> bytes:
    """The user speaks after every tenth exchange."""
    script = []
    for n in range(tokens // exchange_tokens // 10):
        exchanges = rounds(10, exchange_tokens * 9 // 10, exchange_tokens // 10, 10 * n)
        script += [Answer("Done."), f"Request {n}.", *exchanges]
    return msgspec.json.encode(document(api, script[1:]))


def read(api: str, body: bytes) -> Ask:
    return with_body(NamedRoute("", Route()), "", dialect_for(PATHS[api]), body, "")


def plan(ask: Ask) -> Rewrite:
    """Weighs each way, then works out both, where a real compaction needs one."""
    planner = Planner(ask, 0.25, _AIM)
    assert len(planner.ways()) == 2
    planner.with_draft(planner.draft("Notes."))
    return planner.with_stubs()


def whole(api: str, body: bytes) -> bytes:
    ask = read(api, body)
    return rewritten(ask, plan(ask)).body


def cpu_ms(work: Callable[[], object]) -> float:
    times_ms = []
    for _ in range(7):
        gc.collect()
        start = time.thread_time()
        work()
        times_ms.append((time.thread_time() - start) * 1000)
    return statistics.median(times_ms)


def main() -> None:
    header(
        "tokens an exchange", "API", *(f"{size:,}" for size in SIZES), "1,000,000, bytes to bytes"
    )
    for exchange_tokens in (1000, 200):
        for api in PATHS:
            bodies = {size: history(api, size, exchange_tokens) for size in SIZES}
            times_ms = [cpu_ms(partial(plan, read(api, body))) for body in bodies.values()]
            times_ms.append(cpu_ms(partial(whole, api, bodies[1_000_000])))
            row([f"{exchange_tokens:,}", api, *map(ms, times_ms)])
