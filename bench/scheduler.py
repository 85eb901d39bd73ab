"""The scheduler, called from Python: build a graph, then take and finish calls wave by wave."""

import asyncio
import graphlib
import random
from collections.abc import Callable
from functools import partial

import rustworkx

from bench.timing import header, medians_ms, ms, ratio, rounds_ms, row
from toolwave.scheduler import Config, Scheduler, Traits

After = list[list[int]]


def layered(count: int) -> After:
    """Layers of 100, each call after three of the layer before."""
    pick = random.Random(1).sample
    starts = (n // 100 * 100 for n in range(count))
    return [pick(range(start - 100, start), 3) if start else [] for start in starts]


GRAPHS: dict[str, Callable[[int], After]] = {
    "wide": lambda count: [[] for _ in range(count)],
    "chain": lambda count: [[n - 1] if n else [] for n in range(count)],
    "layered": layered,
}
EFFECTS: dict[str, Callable[[int], list[Traits]]] = {
    "one hot file": lambda count: [Traits([], ["file:/src/a.py"])] * count,
    "reads of `*`, then writes": lambda count: (
        [Traits(["*"], [])] * (count // 2)
        + [Traits([], [f"file:/src/{n}.py"]) for n in range(count // 2)]
    ),
}


def ours(after: After | None, calls: list[Traits] | None = None) -> None:
    calls = calls or [Traits([], [])] * len(after or ())
    scheduler = Scheduler()
    config = Config("declared" if after else "inferred", "protect", len(calls))
    scheduler.add(0, scheduler.open(0, config), calls, after)
    done, advance = 0, scheduler.advance
    ready, _ = advance(0, [])
    while ready:
        done += len(ready)
        ready, _ = advance(0, ready)
    assert done == len(calls)


def handed_over(after: After, waves: list[range]) -> None:
    """Python's share alone: look at each call's `after`, then make and read each wave's numbers."""
    _ = [None] * len(after), list(map(len, after))
    for wave in waves:
        max(list(wave))


def with_graphlib(after: After) -> None:
    sorter = graphlib.TopologicalSorter(dict(enumerate(after)))
    sorter.prepare()
    done = 0
    while ready := sorter.get_ready():
        done += len(ready)
        sorter.done(*ready)
    assert done == len(after)


def with_rustworkx(count: int, edges: list[tuple[int, int]]) -> None:
    graph: rustworkx.PyDiGraph[int, None] = rustworkx.PyDiGraph()
    graph.add_nodes_from(range(count))
    graph.add_edges_from_no_data(edges)
    sorter = rustworkx.TopologicalSorter(graph, check_cycle=False, check_args=False)
    done = 0
    while ready := sorter.get_ready():
        done += len(ready)
        sorter.done(ready)
    assert done == count


async def measure() -> None:
    header("100,000 calls", "toolwave", "graphlib", "rustworkx", "handing over alone")
    for name, make in GRAPHS.items():
        after = make(100_000)
        edges = [(earlier, n) for n, each in enumerate(after) for earlier in each]
        width = next((n for n, each in enumerate(after) if each), len(after))
        waves = [range(start, start + width) for start in range(0, len(after), width)]
        rivals: dict[str, Callable[[], object]] = {
            "toolwave": partial(ours, after),
            "graphlib": partial(with_graphlib, after),
            "rustworkx": partial(with_rustworkx, len(after), edges),
            "handing over": partial(handed_over, after, waves),
        }
        took, *peers, least = (await rounds_ms(rivals, 9)).values()
        cells = [f"{ms(peer)} ({ratio(peer, took)})" for peer in peers]
        row([name, ms(took), *cells, ms(least)])

    counts = (10_000, 100_000, 1_000_000)
    header("time a call", *(f"{count:,} calls" for count in counts))
    for name in [*GRAPHS, *EFFECTS]:
        cells = []
        for count in counts:
            run = partial(ours, GRAPHS[name](count)) if name in GRAPHS else None
            run = run or partial(ours, None, EFFECTS[name](count))
            cells.append(f"{(await medians_ms({name: run}, 3))[name] * 1e6 / count:.0f} ns")
        row([name, *cells])


def main() -> None:
    asyncio.run(measure())
