"""Random batches through the real service, against a plain one-at-a-time reference."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.dispatcher.turns import chat, statuses, step, steps, texts
from toolwave.client import CancelToken, Context, ToolError, tool

CELLS = ["a/x", "a/y", "b/x", "c"]
PATHS = [*CELLS, "a", "b", "*"]
KINDS = ["look", "capped_look", "change", "opaque"]

seeded = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@dataclass(frozen=True)
class Plan:
    kind: str
    path: str
    fails: bool

    @property
    def writes(self):
        return self.kind in ("change", "opaque")

    @property
    def reach(self):
        return "*" if self.kind == "opaque" else self.path

    @property
    def cells(self):
        return [cell for cell in CELLS if self.reach == "*" or cell.startswith(self.reach)]

    def conflicts(self, other):
        one, two = sorted([self.reach, other.reach], key=len)
        return (self.writes or other.writes) and ("*" in (one, two) or two.startswith(one))


@dataclass
class World:
    plans: list[Plan]
    delays_ms: list[float]
    state: dict = field(default_factory=lambda: dict.fromkeys(CELLS, ""))
    runs: Counter = field(default_factory=Counter)
    active: set = field(default_factory=set)
    overlaps: list = field(default_factory=list)

    async def run(self, n):
        plan = self.plans[n]
        self.runs[n] += 1
        self.active.add(n)
        self.overlaps.append(set(self.active))
        try:
            seen = {cell: self.state[cell] for cell in plan.cells}
            await asyncio.sleep(self.delays_ms[n] / 1000)
            if plan.writes:
                self.state |= {cell: f"{old}{n};" for cell, old in seen.items()}
            if plan.fails:
                raise ToolError(str(seen))
            return str(seen)
        finally:
            self.active.remove(n)


async def perform(ctx: Context[World], n: int, path: str) -> str:
    return await ctx.value.run(n)


TOOLS = [
    tool(perform, name="look", reads="{path}"),
    tool(perform, name="capped_look", reads="{path}", max_concurrent=2),
    tool(perform, name="change", writes="{path}"),
    tool(perform, name="opaque"),
]

plans = st.lists(
    st.builds(
        Plan,
        st.sampled_from([*KINDS, "look", "change", "change"]),
        st.sampled_from([*PATHS, *CELLS]),
        st.sampled_from([False] * 4 + [True]),
    ),
    min_size=1,
    max_size=14,
)


def delays(*choices):
    return st.lists(st.sampled_from(choices), min_size=14, max_size=14)


def calls(planned):
    return [(plan.kind, {"n": n, "path": plan.path}) for n, plan in enumerate(planned)]


async def one_at_a_time(planned, policy):
    world, outcomes, spoiled = World(planned, [0] * len(planned)), [], []
    for n, plan in enumerate(planned):
        causes = [m for m in spoiled if plan.writes and plan.conflicts(planned[m])]
        if policy == "protect" and causes:
            outcomes.append(("skipped", causes[0]))
        else:
            try:
                outcomes.append(("ok", await world.run(n)))
            except ToolError as error:
                outcomes.append(("failed", f"Error: {error}"))
        if plan.writes and outcomes[-1][0] != "ok":
            spoiled.append(n)
    return outcomes, world.state


@pytest.fixture
async def client(connect):
    """A client, and the means to wait on its loop from a synchronous test."""
    return await connect(*TOOLS), asyncio.get_running_loop().run_until_complete


@seeded
@given(
    planned=plans,
    timings=st.lists(delays(0, 0, 1, 3), min_size=2, max_size=2),
    policy=st.sampled_from(["protect", "continue"]),
    slots=st.integers(1, 8),
)
def test_any_timing_gives_the_serial_outcome(client, planned, timings, policy, slots):
    d, wait = client
    expected, state = wait(one_at_a_time(planned, policy))
    for delays_ms in timings:
        world, turn = World(planned, delays_ms), chat(*calls(planned))
        result = wait(d.run_batch(turn=turn, context=world, on_failure=policy, max_parallel=slots))
        assert expected == [
            (call.status, call.caused_by if call.status == "skipped" else call.text)
            for call in result.calls
        ]
        assert world.state == state


@seeded
@given(
    planned=plans,
    delays_ms=delays(0, 0, 1, 3, 8, float("inf")),
    afters=st.lists(st.none() | st.integers(0, 13), min_size=14, max_size=14),
    order=st.sampled_from(["inferred", "declared"]),
    policy=st.sampled_from(["protect", "continue", "stop", "cancel"]),
    slots=st.integers(1, 8),
    total_ms=st.sampled_from([None, None, 1, 10]),
    cancel_ms=st.sampled_from([None, None, 0, 2, 10]),
)
def test_every_call_ends_once_within_the_limits(
    client, planned, delays_ms, afters, order, policy, slots, total_ms, cancel_ms
):
    d, wait = client
    world, cancel = World(planned, delays_ms), CancelToken()
    after = [[] if m is None or not n else [m % n] for n, m in enumerate(afters)]

    async def run():
        if cancel_ms is not None:
            asyncio.get_running_loop().call_later(cancel_ms / 1000, cancel.cancel)
        batch = d.run_batch(
            steps=steps(
                *[step(c, after=after[n], label=f"s{n}") for n, c in enumerate(calls(planned))]
            ),
            context=world,
            order=order,
            on_failure=policy,
            max_parallel=slots,
            call_timeout_ms=10,
            total_timeout_ms=total_ms,
            cancel=cancel,
        )
        return await asyncio.wait_for(batch, 30)

    result = wait(run())
    assert [call.id for call in result.calls] == [f"s{n}" for n in range(len(planned))]
    assert all(texts(result))
    assert not world.active
    for n, call in enumerate(result.calls):
        assert world.runs[n] <= call.started
        if call.status in ("ok", "failed"):
            assert world.runs[n] == 1
        if call.status == "ok":
            assert not planned[n].fails
        if call.started:
            assert call.status != "skipped"
            assert all(statuses(result)[m] == "ok" for m in after[n])
    for together in world.overlaps:
        assert len(together) <= slots
        assert sum(planned[n].kind == "capped_look" for n in together) <= 2
        for one, two in [(planned[n], planned[m]) for n in together for m in together if n < m]:
            if order == "inferred" or "opaque" not in (one.kind, two.kind):
                assert not one.conflicts(two)
            else:
                assert "change" not in (one.kind, two.kind)
