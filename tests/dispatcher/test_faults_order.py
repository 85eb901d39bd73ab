"""Ordering, failure and cancels, through the whole service."""

import asyncio

import pytest

from tests.dispatcher.turns import bash, chat, edit, read, statuses, step, steps, texts, write
from tests.shell.harness import until
from toolwave.client import CancelToken, Dispatcher, tool


async def test_f1_edits_of_one_file_by_three_names_all_survive(connect, folder):
    d = await connect()
    file = folder / "n.txt"
    turn = chat(
        edit("n.txt", "red", "RED"), edit("./n.txt", "green", "GREEN"), edit(file, "RED", "PINK")
    )
    for _ in range(100):
        file.write_text("red green")
        assert (await d.run_batch(turn=turn)).ok
        assert file.read_text() == "PINK GREEN"


async def test_f1_a_callers_tool_conflicts_with_a_built_in_on_the_same_file(connect, folder):
    @tool(writes="file:{path}")
    async def shout(path: str) -> None:
        text = (folder / path).read_text()
        await asyncio.sleep(0.05)
        (folder / path).write_text(text.upper())

    (folder / "sub").mkdir()
    d = await connect(shout)
    turn = chat(write("n.txt", "red"), ("shout", {"path": "sub/../n.txt"}), edit("n.txt", "R", "b"))
    assert (await d.run_batch(turn=turn)).ok
    assert (folder / "n.txt").read_text() == "bED"


async def test_f2_commands_with_unknown_effects_keep_their_order(connect):
    d = await connect()
    result = await d.run_batch(
        turn=chat(
            write("s.sh", "echo hi > o.txt"),
            bash("sleep 0.3; sh s.sh"),
            bash("cp o.txt p.txt"),
            read("p.txt"),
            ("glob", {"pattern": "*.txt"}),
        )
    )
    assert result.ok
    assert "hi" in texts(result)[3]
    assert sorted(texts(result)[4].split()) == ["o.txt", "p.txt"]


async def test_f3_a_harmless_failure_skips_nothing(connect, folder):
    (folder / "a.txt").write_text("x")
    d = await connect()
    result = await d.run_batch(
        turn=chat(
            bash("grep zzz a.txt"),
            read("absent.txt"),
            ("grep", {"pattern": "zzz", "path": "."}),
            bash("echo alive"),
            write("b.txt", "1"),
        )
    )
    assert statuses(result) == ["ok", "failed", "ok", "ok", "ok"]
    assert "exit code: 1" in texts(result)[0]
    assert "no matches" in texts(result)[2].lower()
    assert (folder / "b.txt").read_text() == "1"


@tool(writes="file:{path}")
def broken(path: str) -> None:
    raise OSError("disk full")


@pytest.mark.parametrize("failing", [edit("a.txt", "absent", "y"), ("broken", {"path": "a.txt"})])
@pytest.mark.parametrize("form", ["steps", "turn"])
async def test_f4_a_failure_skips_only_what_depends_on_it(connect, folder, failing, form):
    (folder / "a.txt").write_text("x")
    d = await connect(broken)
    release = bash("cp a.txt release.txt")
    if form == "turn":
        result = await d.run_batch(turn=chat(failing, write("b.txt", "1"), release))
    else:
        result = await d.run_batch(
            steps=steps(failing, write("b.txt", "1"), step(release, after=0))
        )
    assert statuses(result) == ["failed", "ok", "skipped"]
    assert (folder / "b.txt").exists()
    assert not (folder / "release.txt").exists()
    skipped = result.calls[2]
    assert (skipped.started, skipped.caused_by) == (False, 0)
    assert (skipped.error_name, skipped.error_code) == (
        "FailFastSkippedError",
        "SKIPPED_AFTER_FAILURE",
    )
    assert skipped.text.startswith("Error: Not executed:")
    assert "0 did not succeed" in skipped.text
    assert failing[0] in skipped.text
    assert "never started" in skipped.text


HALF_RUN = (write("a.txt", "1"), bash("touch began; sleep 300"), write("z.txt", "1"))


async def test_f5_a_cancel_answers_every_call(connect, folder):
    d, cancel = await connect(), CancelToken()
    batch = steps(*HALF_RUN[:2], step(HALF_RUN[2], after=1))
    running = asyncio.create_task(d.run_batch(steps=batch, cancel=cancel))
    await until((folder / "began").exists)
    cancel.cancel()
    result = await asyncio.wait_for(running, 3)
    assert statuses(result) == ["ok", "cancelled", "cancelled"]
    assert [call.started for call in result.calls] == [True, True, False]
    assert "interrupted, and may have had effects" in texts(result)[1]
    assert "never started" in texts(result)[2]
    assert not (folder / "z.txt").exists()


async def test_f5_a_dropped_connection_still_fills_every_id(start, folder):
    @tool(writes="file:{path}")
    def save(path: str) -> str:
        return f"saved {path}"

    arguments = ("serve", "--workspace", folder, "--allow", "write,shell")
    server = start(*arguments)
    turn = chat(("save", {"path": "first"}), *HALF_RUN, ("save", {"path": "last"}))
    async with Dispatcher(server.address, tools=[save], folder=folder, reconnect_s=1) as d:
        running = asyncio.create_task(d.run_batch(turn=turn))
        await until((folder / "began").exists)
        await d.plan(turn=turn)  # What the server sent before this answer has arrived.
        server.process.kill()
        result = await running
        assert [m["tool_call_id"] for m in result.answer[1:]] == ["c0", "c1", "c2", "c3", "c4"]
        assert statuses(result) == ["ok", "ok", "unknown", "unknown", "cancelled"]
        assert texts(result)[0] == "saved first"
        assert "may have had effects" in texts(result)[2]
        assert "never started" in texts(result)[4]

        start(*arguments, listen=server.address)
        assert (await d.run_batch(turn=chat(("save", {"path": "again"})))).ok
    assert not (folder / "z.txt").exists()


async def test_f7_a_capped_tool_runs_singly_and_waits_off_the_clock(connect, folder):
    active, most = 0, 0

    @tool(read_only=True, max_concurrent=1, timeout_ms=2000)
    async def ask() -> None:
        nonlocal active, most
        active += 1
        most = max(most, active)
        await asyncio.sleep(1)
        active -= 1

    (folder / "a.txt").write_text("x")
    d = await connect(ask)
    result = await d.run_batch(turn=chat(*[("ask", {})] * 4, read("a.txt")))
    assert result.ok
    assert most == 1
    assert result.calls[3].start_ms > 2000
    assert result.calls[4].start_ms == result.calls[0].start_ms
