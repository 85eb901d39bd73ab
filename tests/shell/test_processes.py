import asyncio
import os
import signal
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import uvloop

from tests.shell.harness import Batch, Result, dispatcher_process, processes_in, until
from toolwave.dispatcher.output.spool import Spool

STUBBORN = """
echo begun
(trap '' TERM; touch deaf; sleep 60) &
(setsid bash -c "trap '' TERM; touch detached; sleep 60" &)
sleep 60 & kill -STOP $!
until [ -e deaf -a -e detached ]; do sleep 0.01; done
touch ready
"""


async def cancel(task: asyncio.Future[object]) -> None:
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_cancelling_ends_the_whole_tree(batch: Batch, workspace: Path, spool: Spool) -> None:
    task = batch.start(STUBBORN + "sleep 60", spool)
    await until((workspace / "ready").exists)
    began = time.monotonic()
    await cancel(task)
    assert time.monotonic() - began < 2
    assert not processes_in(workspace)
    assert spool.head(6) == "begun\n"


async def test_a_cancelled_command_may_clean_up(batch: Batch, spool: Spool) -> None:
    task = batch.start("trap 'echo cleaned; exit' TERM; sleep 60 & echo up; wait", spool)
    await until(spool.__len__)
    await cancel(task)
    assert spool.head(99) == "up\ncleaned\n"


async def test_cancelling_at_any_moment(batch: Batch, workspace: Path, spool: Spool) -> None:
    for delay_ms in range(12):
        task = batch.start("sleep 60 | sleep 60", spool)
        await asyncio.sleep(delay_ms / 2000)
        await cancel(task)
        assert not processes_in(workspace)


async def test_background_children_end_with_the_batch(workspace: Path) -> None:
    async with Batch(workspace) as batch:
        assert await batch.run(STUBBORN) == Result("begun\n")
        assert [process.name() for process in processes_in(workspace)].count("sleep") >= 2
    assert not processes_in(workspace)


async def test_a_background_child_prints_on_and_can_be_killed(
    batch: Batch, workspace: Path
) -> None:
    server = "until [ -e go ]; do sleep 0.01; done; seq 300000 && touch printed; exec sleep 60"
    assert await batch.run(f"({server}) & echo $! > pid; echo up") == Result("up\n")
    (workspace / "go").touch()
    await until((workspace / "printed").exists)
    assert await batch.run("kill $(cat pid)") == Result("")
    await until(lambda: not processes_in(workspace))


async def test_a_noisy_background_child_does_not_hold_up_the_call(batch: Batch) -> None:
    assert (await batch.run("yes &")).ok


async def test_a_killed_launcher_is_a_failure_and_leaves_nothing(
    batch: Batch, workspace: Path
) -> None:
    result = await batch.run("sleep 60 & kill -9 $PPID; wait")
    assert not result.ok
    assert "launcher failed" in result.text
    await until(lambda: not processes_in(workspace))


async def test_the_tree_ends_with_a_killed_dispatcher(workspace: Path, outside: Path) -> None:
    environment = os.environ | {"TMPDIR": str(outside)}
    with dispatcher_process(workspace, STUBBORN + "sleep 60", env=environment) as dispatcher:
        await until((workspace / "ready").exists)
        dispatcher.kill()
    await until(lambda: not processes_in(workspace))


async def test_the_terminal_and_its_ctrl_c_are_out_of_reach(workspace: Path) -> None:
    keyboard, terminal = os.openpty()
    prelude = """
import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, lambda *_: pathlib.Path(sys.argv[1], "interrupted").touch())
"""
    command = "touch ready; until [ -e interrupted ]; do sleep 0.01; done; echo on; : </dev/tty"
    with dispatcher_process(
        workspace, command, prelude=prelude, stdin=terminal, start_new_session=True
    ) as dispatcher:
        await until((workspace / "ready").exists)
        os.write(keyboard, b"\x03")
        text, _ = dispatcher.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert text.startswith("on\n")
    assert text.endswith("[exit code: 1]\n")


async def test_endless_output_leaves_the_loop_free_and_memory_flat(
    batch: Batch, spool: Spool
) -> None:
    tracemalloc.start()
    try:
        task = batch.start("yes", spool)
        turns = 0
        while len(spool) < 100 * 2**20:
            await asyncio.sleep(0)
            turns += 1
        await cancel(task)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert turns > 1000
    assert peak_bytes < 8 * 2**20


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_hundred_at_once_leave_nothing(
    workspace: Path, new_loop: Callable[[], asyncio.AbstractEventLoop]
) -> None:
    codes = [3 if index % 17 == 0 else 0 for index in range(100)]

    async def main() -> None:
        # As in the threads of some libraries.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGTERM})
        this = psutil.Process()
        descriptors, children = this.num_fds(), set(this.children())
        async with Batch(workspace) as batch:
            results = await asyncio.gather(
                batch.run("sleep 60 &"),
                *(batch.run(f"echo {index}; exit {code}") for index, code in enumerate(codes)),
            )
        assert [result.exit_code for result in results[1:]] == codes
        assert [int(result.text.split()[0]) for result in results[1:]] == list(range(100))
        assert set(this.children()) <= children
        assert this.num_fds() <= descriptors
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def run() -> None:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(main())

    with ThreadPoolExecutor() as threads:
        threads.submit(run).result()


def test_uvloop_notices_every_launcher_that_exits(workspace: Path) -> None:
    """One that leaves a byte unread resets its socket, which uvloop announces only once."""

    async def main() -> None:
        async with Batch(workspace) as batch:
            for _ in range(100):
                assert await batch.run("true") == Result("")

    uvloop.run(asyncio.wait_for(main(), 20))
