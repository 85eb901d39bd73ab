"""Giving slots to the longest expected path: the real scheduler, in simulated time.

Batches of 12 to 32 steps on 8 slots or on 4 mix reads, searches, fetches, linters, builds and
tests; a third of the steps come after an earlier one. A step's real time varies around its kind's
median by a factor of 1.6, and the scheduler is told only the median. The lower bound is the larger
of the longest chain and the work divided by the slots.
"""

import heapq
import random
import statistics

from bench.timing import header, row
from toolwave.scheduler import Config, Scheduler, Traits

KINDS = {5: 6, 40: 3, 700: 3, 1500: 3, 4000: 3, 9000: 2}
"""Each median in ms, and how common it is."""


def makespan(took: list[int], after: list[list[int]], slots: int, told: list[int] | None) -> int:
    scheduler, now, running, ended = Scheduler(), 0, [], []
    key = scheduler.open(now, Config("declared", "continue", slots))
    scheduler.add(now, key, [Traits((), ())] * len(took), after)
    if told:
        scheduler.expect(now, key, told)
    while True:
        for call in scheduler.advance(now, ended)[0]:
            heapq.heappush(running, (now + took[call - key], call))
        if not running:
            return now
        now, call = heapq.heappop(running)
        ended = [call]


def main() -> None:
    header(
        "slots", "over the bound, in the model's order", "longest path first", "batches made longer"
    )
    for slots in (8, 4):
        plain, ranked = [], []
        for seed in range(2000):
            rng = random.Random(seed)
            medians = rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(12, 32))
            took = [round(ms * rng.lognormvariate(0, 0.47)) + 1 for ms in medians]
            after = [
                [rng.randrange(n)] if n and rng.random() < 1 / 3 else [] for n in range(len(took))
            ]
            bound = max(makespan(took, after, len(took), None), sum(took) / slots)
            plain.append(makespan(took, after, slots, None) / bound - 1)
            ranked.append(makespan(took, after, slots, medians) / bound - 1)
        longer = statistics.mean(new > old + 0.01 for old, new in zip(plain, ranked, strict=True))
        row([slots, *(f"{statistics.mean(each):.1%}" for each in (plain, ranked)), f"{longer:.0%}"])
