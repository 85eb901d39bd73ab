import asyncio
import json

import pytest

from tests.dispatcher.turns import bash, chat, read, statuses, step, steps, texts, write
from toolwave.client import tool


def column(result, key):
    return [each[key] for each in result["steps"]]


async def test_the_result_has_the_documented_shape(connect):
    d = await connect()
    result = await d.run_tools([step(bash("echo hi"), label="greet")])
    assert isinstance(result.pop("totalMs"), int)
    assert isinstance(result["steps"][0].pop("ms"), int)
    only = {"index": 0, "label": "greet", "tool": "bash", "ok": True, "skipped": False}
    only |= {"status": "ok", "chars": 3, "summary": "hi\n"}
    assert result == {"ok": True, "via": "execute", "steps": [only]}


async def test_commands_overlap_and_after_orders_them(connect):
    d = await connect()
    meet = "touch {}; until [ -e {} ]; do sleep 0.01; done"
    result = await d.run_tools(
        [
            step(bash(meet.format("a", "b") + "; echo 1 > one"), label="first"),
            step(bash(meet.format("b", "a") + "; echo 2 > two")),
            step(bash("cat one two"), after=["first", 1]),
        ]
    )
    assert column(result, "summary")[2] == "1\n2\n"


async def test_an_invalid_step_costs_only_itself_and_its_dependents(connect):
    d = await connect()
    result = await d.run_tools(
        [
            {"arguments": {}},
            step(bash("true"), after="later"),
            step(bash("true"), after=1),
            step(bash("true"), depends_on=0),
            step(("run_tools", steps(bash("true")))),
            step(bash("true"), label="later"),
        ]
    )
    assert column(result, "status") == ["invalid"] * 2 + ["skipped"] + ["invalid"] * 2 + ["ok"]
    assert column(result, "tool")[0] == "(invalid)"
    summaries = column(result, "summary")
    assert summaries[0].startswith("ERROR: step[0]:")
    assert summaries[1].startswith('ERROR: step[1]: `after` names "later"')
    assert "step 1 did not succeed" in summaries[2]
    assert "depends_on" in summaries[3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stopOnError": True}, ["failed", "skipped"]),
        ({"stopOnError": False}, ["failed", "ok"]),
        ({"stopOnError": True, "exitCodeIsError": False}, ["ok", "ok"]),
    ],
)
async def test_failure_options(connect, options, expected):
    d = await connect()
    result = await d.run_tools(steps(bash("exit 3"), bash("true"), maxParallel=1, **options))
    assert column(result, "status") == expected


async def test_the_cancel_policy_interrupts_calls_in_flight(connect):
    d = await connect()
    result = await d.run_batch(steps=steps(bash("sleep 300"), bash("exit 1")), on_failure="cancel")
    assert statuses(result) == ["cancelled", "failed"]
    assert result.calls[0].caused_by == 1


async def test_time_limits(connect):
    d = await connect()
    result = await d.run_batch(steps=steps(bash("sleep 300"), stepTimeoutMs=100))
    assert texts(result)[0].startswith("Error: Timed out after 100 ms")
    batch = steps(bash("sleep 300"), bash("true"), maxParallel=1, totalTimeoutMs=100)
    result = await d.run_batch(steps=batch)
    assert [(c.status, c.started) for c in result.calls] == [
        ("timed_out", s) for s in (True, False)
    ]


async def test_a_call_that_will_not_stop_blocks_what_conflicts_with_it(connect):
    release = asyncio.Event()

    @tool(writes="file:{path}", timeout_ms=20)
    async def stuck(path: str) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await release.wait()

    d = await connect(stuck, stop_grace_ms=50)
    result = await d.run_batch(turn=chat(("stuck", {"path": "a"}), read("a"), write("b", "1")))
    release.set()
    assert statuses(result) == ["timed_out", "skipped", "ok"]
    assert "may still be writing" in texts(result)[1]


async def test_per_step_chars_caps_each_output(connect):
    d = await connect()
    result = await d.run_tools(steps(bash("seq 1000"), bash("echo short"), perStepChars=300))
    assert [len(summary) for summary in column(result, "summary")] == [300, 6]
    assert column(result, "chars") == [3893, 6]


async def test_a_model_calls_run_tools_in_a_turn(connect):
    d = await connect()
    inner = steps(bash("cp a b"), step(bash("seq 100000; cat b"), after=0))
    answer = await d.run_turn(chat(write("a", "copied"), ("run_tools", inner), read("b")))
    result = json.loads(answer[2]["content"])
    assert (result["ok"], result["via"]) == (True, "execute")
    assert sum(map(len, column(result, "summary"))) <= 12_000
    assert column(result, "summary")[1].endswith("copied")
    assert "copied" in answer[3]["content"]


async def test_a_plan_gives_waves_and_reasons_and_runs_nothing(connect, folder):
    d = await connect()
    plan = await d.plan(turn=chat(write("a", "1"), write("b", "1"), read("a"), bash("make")))
    assert [call.wave for call in plan] == [0, 0, 1, 2]
    assert plan[2].reason == f"waits for call 0: both use file:{folder}/a"
    assert "could touch anything" in plan[3].reason
    assert not list(folder.iterdir())


async def test_telemetry_has_a_line_a_batch_and_no_content(connect, tmp_path):
    path = tmp_path / "logs" / "telemetry.jsonl"
    d = await connect(telemetry_path=path)
    await d.run_turn(chat(bash("echo SECRET; exit 1 > f"), write("a", "SECRET")), session="s\n1")
    await d.run_tools(steps(write("a", "SECRET"), read("a")))
    first, second = map(json.loads, path.read_text().splitlines())
    assert "SECRET" not in path.read_text()
    assert (first["session"], first["kind"], first["ok"]) == ("s\n1", "turn", False)
    assert [(c["status"], c["causedBy"]) for c in first["calls"]] == [
        ("failed", None),
        ("skipped", 0),
    ]
    assert [call["waitedFor"] for call in second["calls"]] == ["nothing", "conflict"]


async def test_the_longest_path_gets_a_slot_first_once_its_time_is_known(connect):
    begun = []

    @tool(read_only=True)
    async def run(command: str) -> None:
        begun.append(command)
        await asyncio.sleep(0.5 if command == "make all" else 0)

    d = await connect(run)
    batch = steps(*[("run", {"command": c}) for c in ("ls", "pwd", "make all")], maxParallel=1)
    for more in ({}, {}, {"stopOnError": True}):
        assert (await d.run_tools(batch | more))["ok"]
    assert begun[::3] == ["ls", "make all", "ls"]
