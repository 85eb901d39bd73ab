"""Times rivals in turn, so that the machine's drift falls on all alike, and prints tables."""

import gc
import inspect
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


class Own(float):
    """Seconds that a rival has measured itself, to leave out what is not being compared."""


async def rounds_ms(
    rivals: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1
) -> dict[str, list[float]]:
    """Each rival's median in each round of `repeats` runs, after one round to warm up."""
    medians: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    gc.freeze()  # Or the libraries that are loaded would slow every rival's collections.
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            gc.collect()
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                if inspect.isawaitable(result := rival()):
                    result = await result
                times.append(result if isinstance(result, Own) else time.perf_counter() - start)
            medians[name].append(statistics.median(times) * 1000)
    gc.unfreeze()
    return {name: each[1:] for name, each in medians.items()}


async def medians_ms(
    rivals: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1
) -> dict[str, float]:
    took = await rounds_ms(rivals, rounds, repeats)
    return {name: statistics.median(each) for name, each in took.items()}


def ms(value: float | Sequence[float]) -> str:
    value = value if isinstance(value, int | float) else statistics.median(value)
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def ratio(peer: Sequence[float], ours: Sequence[float]) -> str:
    """The median of the rounds' ratios, and half the distance between their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(peer, ours, strict=True)])
    return f"{middle:.{1 if middle >= 1 else 2}f}x ±{(high - low) / 2 / middle:.0%}"


def header(*names: str) -> None:
    print()
    row(names)
    row("---" for _ in names)


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
