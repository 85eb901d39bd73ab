"""The wait for first tokens in long coding sessions, on simulated backends, beside other ways."""

import statistics
from collections.abc import Sequence

from bench.compaction.backend import GPUS, Machine, Simulated
from bench.compaction.clock import run_virtually
from bench.compaction.replay import Played, floor_s, play, tail_s
from bench.compaction.rivals import OTHERS, OURS, Rival, tokens_of
from bench.compaction.workload import FACTS, Session, Size, session
from bench.timing import header, row

SEEDS = range(5)


def simulate(each: Session, rival: Rival, machine: Machine, idle: bool) -> Played:
    return run_virtually(play(each, rival, Simulated(machine, each.size.summary_tokens), idle))


def total_s(runs: Sequence[Played]) -> float:
    return statistics.mean(sum(run.waits_s) for run in runs)


def compaction_s(runs: Sequence[Played]) -> float:
    return statistics.mean([wait for run in runs for wait in run.compactions_s] or [0])


def compare(sessions: list[Session], machine: Machine) -> None:
    def runs(rival: Rival, idle: bool) -> list[Played]:
        return [simulate(each, rival, machine, idle) for each in sessions]

    def over_others(seconds: float, others: Sequence[float]) -> str:
        return f"{seconds:.1f} s ({', '.join(f'{seconds / other:.2f}' for other in others)})"

    # The others do nothing in a pause, so idle time changes nothing for them.
    played = {name: runs(rival, False) for name, rival in OTHERS.items()}
    bases = [played["the usual way"], played["LangChain"]]
    totals, compactions = list(map(total_s, bases)), list(map(compaction_s, bases))
    # With no pause, compact_early has nothing to use.
    played["toolwave, no idle time"] = runs(OURS["toolwave"], False)
    played |= {f"{name}, idle time": runs(rival, True) for name, rival in OURS.items()}

    over = "(over the usual way's, LangChain's)"
    header(machine.name, f"total wait {over}", f"at a compaction {over}", "compactions", *FACTS)
    for name, each in played.items():
        count = statistics.mean(len(run.compactions_s) for run in each)
        facts = (f"{statistics.mean(run.facts[kind] for run in each):.1f}" for kind in FACTS)
        at_one = over_others(compaction_s(each), compactions) if count else ""
        row([name, over_others(total_s(each), totals), at_one, f"{count:.1f}", *facts])
    least_s = statistics.mean(floor_s(each, machine) for each in sessions)
    tail = over_others(tail_s(sessions[0], machine), compactions)
    row(["floor", over_others(least_s, totals), tail, "", *("" for _ in FACTS)])
    held_up_s = max(run.held_up_s for run in played["toolwave, idle time"])
    print(f"\nBy default, cancelled work held up a request for {held_up_s:.2f} s at most.")


def main() -> None:
    sessions = [session(seed, Size()) for seed in SEEDS]
    lengths = [sum(tokens_of([t.given, t.reply]) for t in each.turns) for each in sessions]
    print(f"\nSimulated. Sessions of {min(lengths):,} to {max(lengths):,} tokens.")
    for machine in GPUS:
        compare(sessions, machine)
