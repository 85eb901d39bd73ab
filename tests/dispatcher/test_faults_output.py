"""Processes, and output of every size."""

import asyncio
import os
import re
import threading

import psutil
import pytest

from tests.dispatcher.turns import bash, chat, read, statuses, steps, texts, write
from tests.shell.harness import processes_in, until
from toolwave.client import CancelToken, Dispatcher, Reason, ToolwaveError, tool

STUBBORN = "echo begun; (trap '' TERM; touch began; sleep 6; touch late) & wait"


async def test_f12_a_time_out_ends_the_whole_tree(connect, folder):
    d = await connect()
    result = await asyncio.wait_for(d.run_batch(turn=chat(bash(STUBBORN, timeoutMs=1000))), 4)
    assert statuses(result) == ["timed_out"]
    assert texts(result)[0].startswith("begun\n")
    assert processes_in(folder) == []
    assert not (folder / "late").exists()


async def test_f12_so_does_cancelling_the_callers_task(connect, folder):
    d = await connect()
    running = asyncio.create_task(d.run_turn(chat(bash(STUBBORN))))
    await until((folder / "began").exists)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert processes_in(folder) == []
    assert not (folder / "late").exists()


@pytest.mark.parametrize("child", ["sleep 20", "(for i in $(seq 200); do echo t; sleep 0.1; done)"])
async def test_f13_a_background_child_holds_nothing_up(connect, folder, child):
    d = await connect()
    result = await asyncio.wait_for(d.run_batch(turn=chat(bash(f"{child} & echo up"))), 2)
    assert result.ok
    assert "up" in texts(result)[0]
    assert processes_in(folder) == []


async def test_f14_binary_and_empty_output(connect, folder):
    (folder / "data").write_bytes(bytes(range(256)) * 4)
    d = await connect()
    answer = await d.run_turn(chat(bash(r"printf 'A\377\000B'"), read("data"), bash("true")))
    mixed, binary, empty = (message["content"] for message in answer[1:])
    assert re.fullmatch("A[^\0]*B", mixed)
    assert "binary" in binary.lower()
    assert len(binary) < 200
    assert empty == "(no output)"


async def test_f15_clipping_keeps_both_ends_and_the_rest_can_be_read(connect):
    d = await connect()
    result = await d.run_batch(turn=chat(bash("seq 200000; echo BROKE >&2; exit 3")))
    (call,) = result.calls
    assert call.text.startswith("1\n2\n3\n")
    assert call.text.endswith("BROKE\n[exit code: 3]")
    assert call.exit_code == 3
    head, omitted, tail = re.fullmatch(
        r"(.*)\n\[([\d,]+) characters omitted.*?\]\n(.*)", call.text, re.S
    ).groups()
    middle = await d.read_output(call.output_handle, len(head), int(omitted.replace(",", "")))
    expected = "".join(f"{n}\n" for n in range(1, 200_001)) + "BROKE\n[exit code: 3]"
    assert head + middle + tail == expected
    assert call.chars == len(expected)


@pytest.mark.parametrize("prefix", ["", "a", "ab", "abc"])
async def test_f15_no_character_is_split(connect, folder, prefix):
    whole = prefix + "😀" * 100_000
    (folder / "emoji").write_text(whole)
    d = await connect()
    (call,) = (await d.run_batch(steps=steps(bash("cat emoji")))).calls
    assert re.fullmatch(prefix + r"😀+\n\[[ -~]+\]\n😀+", call.text)
    assert await d.read_output(call.output_handle, 0, 200_000) == whole


async def test_f16_results_share_one_allowance(connect, folder):
    for n in range(12):
        (folder / f"{n}.txt").write_text(f"{'x' * 79}\n" * 512)
    d = await connect()
    turn = chat(*[read(f"{n}.txt") for n in range(12)], bash("echo tiny"))
    *large, tiny = texts(await d.run_batch(turn=turn, max_output_chars=60_000))
    assert tiny == "tiny\n"
    assert 59_000 < sum(map(len, large)) + len(tiny) <= 60_000
    assert max(map(len, large)) - min(map(len, large)) < 10
    for text in large:
        hint = re.search(r"read_output (\{.*?\})", text)[1]
        assert "xxxx" in (await d.run_turn(chat(("read_output", hint))))[1]["content"]


async def test_f17_large_messages_pass_and_an_oversized_result_fails_alone(connect, folder):
    @tool(read_only=True)
    def big(size: int) -> str:
        return "y" * size

    d = await connect(big)
    turn = chat(write("a", "x" * 6_000_000), ("big", {"size": 6_000_000}), ("big", {"size": 2**26}))
    result = await d.run_batch(turn=turn)
    assert statuses(result) == ["ok", "ok", "failed"]
    assert (folder / "a").stat().st_size == result.calls[1].chars == 6_000_000
    assert len(await d.read_output(result.calls[1].output_handle, 0, 7_000_000)) == 6_000_000
    assert "64 MiB" in texts(result)[2]

    with pytest.raises(ToolwaveError, match="64 MiB") as refused:
        await d.run_turn(chat(write("b", "x" * 2**26)))
    assert refused.value.reason == Reason.TOO_LARGE
    assert not (folder / "b").exists()


async def test_memory_stays_bounded_however_much_a_command_prints(start, folder):
    server = start("serve", "--workspace", folder, "--allow", "shell")
    async with Dispatcher(server.address) as d:
        result = await d.run_tools(steps(bash("yes | head -c 400000000; echo end")))
    assert result["steps"][0]["chars"] == 400_000_004
    assert result["steps"][0]["summary"].endswith("y\nend\n")
    with open(f"/proc/{server.process.pid}/status") as status:
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])
    assert peak_kib < 200 * 1024


async def test_100_commands_at_once_leave_nothing_behind(folder):
    def held():
        return len(os.listdir("/proc/self/fd")), asyncio.all_tasks(), psutil.Process().children()

    failing = {3, 17, 42, 64, 88, 99}
    # Each waits until all have begun, so they do run at once.
    together = 'touch $$; until [ -e go ]; do sleep 0.2; done; exit "$(cat)"'
    batch = steps(
        *[bash(together, stdin="3" if n in failing else "0") for n in range(100)], maxParallel=100
    )
    threads, before = set(threading.enumerate()), held()
    limits = {"max_steps": 100, "max_parallel_ceiling": 100}
    async with Dispatcher(workspace=folder, allow="shell", **limits) as d:
        running = asyncio.create_task(d.run_batch(steps=batch))
        await until(lambda: len(list(folder.iterdir())) == 100)
        (folder / "go").touch()
        result = await running
        assert held() == before
    assert statuses(result) == ["failed" if n in failing else "ok" for n in range(100)]
    assert {result.calls[n].exit_code for n in failing} == {3}
    assert processes_in(folder) == []
    assert held() == before
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("toolwave")]


async def test_a_cancelled_batch_leaves_no_task(connect, folder):
    @tool(read_only=True)
    async def forever() -> None:
        await asyncio.Event().wait()

    d, cancel = await connect(forever), CancelToken()
    await d.run_tools(steps(bash("true")))
    before = asyncio.all_tasks()
    batch = steps(("forever", {}), bash("touch began; sleep 300"))
    running = asyncio.create_task(d.run_batch(steps=batch, cancel=cancel))
    await until((folder / "began").exists)
    cancel.cancel()
    assert statuses(await running) == ["cancelled", "cancelled"]
    await until(
        lambda: {t for t in asyncio.all_tasks() if t.get_name() != "toolwave lease"} <= before
    )
