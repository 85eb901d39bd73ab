"""The predictor's error and range beyond the measured depth, on published and made-up backends."""

import asyncio
import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.timing import header, medians_ms, ms, row
from toolwave.budget.curve import Curve, Sample
from toolwave.budget.predictor import fit
from toolwave.budget.samples_csv import read_samples

CURVES = Path(__file__).parents[2] / "shared/backends/curves"


class Backend(NamedTuple):
    """Reads in batches as a server does, so its times do not follow the fitted formula."""

    overhead_ms: float
    token_ms: float
    halving_tokens: float
    batch_tokens: int = 512
    least_tokens: int = 1
    """A shorter batch is bound by memory, and costs as much as one of this size."""
    weights_power: float = 1.0
    """Below 1 for a mixture of experts, where a short batch still loads most of them."""
    attention_power: float = 1.0

    def prefill_ms(self, cached: int, new: int) -> float:
        tokens = 0.0
        for done in range(0, new, self.batch_tokens):
            size = min(self.batch_tokens, new - done)
            padded = max(size, self.least_tokens)
            depth = (cached + done + size / 2) / self.halving_tokens
            tokens += self.batch_tokens * (padded / self.batch_tokens) ** self.weights_power
            tokens += padded * depth**self.attention_power
        return self.overhead_ms + self.token_ms * tokens


def any_gpu(rng: random.Random) -> Backend:
    def between(low: float, high: float) -> float:
        return low * math.pow(high / low, rng.random())

    return Backend(
        between(2, 60),
        between(0.05, 2),
        between(6_000, 150_000),
        rng.choice([512, 2048]),
        round(between(8, 100)),
        rng.choice([1, 1, 0.7]),
        rng.uniform(0.96, 1.06),
    )


def any_cpu(rng: random.Random) -> Backend:
    return Backend(rng.uniform(5, 300), rng.uniform(2, 30), 500 * 20 ** rng.random(), 512, 32)


def any_hosted(rng: random.Random) -> Backend:
    return Backend(rng.uniform(200, 800), rng.uniform(0.02, 0.1), 50_000 * 10 ** rng.random())


def turns(rng: random.Random, start: int, longest: int) -> list[tuple[int, int]]:
    sizes = []
    while start < 16_384:
        sizes.append((start, round(longest ** rng.random())))
        start += sizes[-1][1] + rng.randrange(50, 300)
    return sizes


def scattered(count: int, rng: random.Random) -> list[tuple[int, int]]:
    return [(rng.randrange(100_000), round(4000 ** rng.random())) for _ in range(count)]


PROBES = [(0, 512 << doublings) for doublings in range(6)]


class Workload(NamedTuple):
    sizes: Callable[[random.Random], list[tuple[int, int]]]
    backend: Callable[[random.Random], Backend] = any_gpu
    noise: float = 0.02
    queued: float = 0.0
    warm_up: bool = False

    def run(self, seed: int) -> tuple[Backend, list[Sample]]:
        rng = random.Random(seed)
        backend, samples = self.backend(rng), list[Sample]()
        for cached, new in self.sizes(rng):
            took = backend.prefill_ms(cached, new) * (1 + abs(rng.gauss(0, self.noise)))
            if rng.random() < self.queued or (self.warm_up and not samples):
                took += 200 * 50 ** rng.random()
            samples.append(Sample(cached, new, took))
        return backend, samples


WORKLOADS = {
    "six cold probes": Workload(lambda _: PROBES),
    "six probes, a warm-up": Workload(lambda _: PROBES, warm_up=True),
    "four probes, a warm-up": Workload(lambda _: PROBES[2:], warm_up=True),
    "three probes, a warm-up": Workload(lambda _: [PROBES[0], *PROBES[3::2]], warm_up=True),
    "rows of one size": Workload(lambda _: [(n * 2048, 2048) for n in range(8)]),
    "a conversation": Workload(lambda rng: [(0, 3000), *turns(rng, 3000, 3000)]),
    "the same, 30% queued": Workload(lambda rng: [(0, 3000), *turns(rng, 3000, 3000)], queued=0.3),
    "probes, then short turns": Workload(lambda rng: [*PROBES[:5], *turns(rng, 2000, 400)]),
    "one cold, then short turns": Workload(lambda rng: [(0, 3000), *turns(rng, 3000, 400)]),
    "only short turns": Workload(lambda rng: turns(rng, 2000, 400)),
    "two samples": Workload(lambda _: PROBES[2::2]),
    "one sample": Workload(lambda _: PROBES[4:5]),
    "CPU, 10% noise": Workload(lambda _: PROBES[:4] * 2, any_cpu, 0.1),
    "hosted, 20% noise": Workload(lambda _: PROBES * 3, any_hosted, 0.2, 0.1),
}


class Outcome(NamedTuple):
    """Each is a ratio to the truth, less one."""

    error: float
    low: float
    high: float
    average_rate: float

    @property
    def held(self) -> bool:
        return self.low <= 0 <= self.high


def judge(curve: Curve, samples: list[Sample], tokens: int, truth_ms: float) -> Outcome:
    token_ms = sum(each.prefill_ms for each in samples) / sum(each.new_tokens for each in samples)
    return Outcome(*(each / truth_ms - 1 for each in (*curve.cold(tokens), tokens * token_ms)))


def simulate(workload: Workload, seeds: range) -> Iterator[tuple[Curve, Outcome, Outcome]]:
    for seed in seeds:
        backend, samples = workload.run(seed)
        curve = fit(samples)
        assert curve
        twice, fourfold = (
            judge(curve, samples, tokens, backend.prefill_ms(0, tokens))
            for tokens in (2 * curve.depth_tokens, 4 * curve.depth_tokens)
        )
        yield curve, twice, fourfold


def measured_cold_ms(samples: list[Sample], tokens: int) -> float | None:
    """The sum of equal chunks if the file has them, else its cold runs; None beyond its depth."""
    if tokens > 1.05 * max(each.cached_tokens + each.new_tokens for each in samples):
        return None
    if sizes := {each.new_tokens for each in samples if each.cached_tokens}:
        size = max(sizes)
        chunks = sorted((s.cached_tokens, s.prefill_ms) for s in samples if s.new_tokens == size)
        depths, chunk_ms = zip(*chunks, strict=True)
        return float(np.interp(np.arange(0, tokens, size), depths, chunk_ms).sum())
    lengths = sorted({each.new_tokens for each in samples})
    times = [statistics.mean(s.prefill_ms for s in samples if s.new_tokens == n) for n in lengths]
    return math.exp(np.interp(math.log(tokens), np.log(lengths), np.log(times)))


def cut_offs(path: Path) -> Iterator[tuple[Curve, Outcome, Outcome]]:
    """Fit the rows down to each depth that leaves three or more, and a truth at four times it."""
    samples = read_samples(path)
    # Turns of mixed sizes do not add up to a cold run, so theirs are in a file of their own.
    truths = read_samples(path.with_name(path.name.replace("-conversation", "-cold")))
    depths = {each.new_tokens for each in truths if not each.cached_tokens}
    if any(each.cached_tokens for each in truths):
        depths = {2048 << doublings for doublings in range(8)}
    for depth in sorted(depths):
        seen = [each for each in samples if each.cached_tokens + each.new_tokens <= depth]
        near, far = (measured_cold_ms(truths, times * depth) for times in (2, 4))
        if len(seen) >= 3 and near and far and (curve := fit(seen)):
            yield curve, judge(curve, seen, 2 * depth, near), judge(curve, seen, 4 * depth, far)


def published(folder: Path) -> None:
    header("curve", "depth", "rows", "2x (range)", "4x (range)", "average rate", "caveat")
    for path in sorted(folder.glob("*.csv")):
        for curve, *both in cut_offs(path):
            errors = [f"{each.error:+.0%} ({each.low:+.0%} to {each.high:+.0%})" for each in both]
            rate = ", ".join(f"{each.average_rate:+.0%}" for each in both)
            caveat = "yes" if curve.caveat else "no"
            row([path.stem, f"{curve.depth_tokens:,}", curve.samples, *errors, rate, caveat])


def synthetic(seeds: range) -> None:
    header(
        "samples",
        "median error 2x, 4x",
        "within 10%",
        "range holds",
        "high / low at 4x",
        "average rate",
        "caveat",
    )
    for name, workload in WORKLOADS.items():
        curves, *both = zip(*simulate(workload, seeds), strict=True)
        columns = [
            [statistics.median(abs(each.error) for each in at) for at in both],
            [statistics.mean(abs(each.error) <= 0.1 for each in at) for at in both],
            [statistics.mean(each.held for each in at) for at in both],
            [statistics.median(abs(each.average_rate) for each in at) for at in both],
            [statistics.mean(bool(curve.caveat) for curve in curves)],
        ]
        cells = [", ".join(f"{value:.0%}" for value in column) for column in columns]
        width = statistics.median((1 + each.high) / (1 + each.low) for each in both[1])
        row([name, *cells[:3], f"{width:.1f}", *cells[3:]])


def speed() -> None:
    header("samples", "time to fit")
    for count in (4, 256, 100_000):
        _, samples = Workload(partial(scattered, count), queued=0.1).run(0)
        took = asyncio.run(medians_ms({"fit": partial(fit, samples)}, 9))["fit"]
        row([f"{count:,}", ms(took)])


def main() -> None:
    if CURVES.is_dir():
        published(CURVES)
    synthetic(range(1000, 1200))
    speed()
