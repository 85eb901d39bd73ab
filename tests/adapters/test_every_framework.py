"""What each adapter must do, in its real framework."""

import asyncio
import concurrent.futures
import contextlib
import subprocess
import threading

import pytest

from tests.adapters.frameworks import FRAMEWORKS
from toolwave.adapters.gate import Gate
from toolwave.client import Reason, ToolwaveError

WRITES = {"writes": "file:{path}"}
EFFECTS = {"edit": WRITES, "write": WRITES, "meet": WRITES, "read": {"reads": "file:{path}"}}
SKIPPED = "Error: Not executed:"
PATIENCE_S = 20


@pytest.fixture(params=FRAMEWORKS)
def run(request):
    return FRAMEWORKS[request.param]


class Files:
    def __init__(self, folder, overlap_s=0.0):
        """An edit waits up to `overlap_s`, between its read and its write, for another to read."""
        self.folder, self.overlap_s = folder, overlap_s
        self.both, self.writing = threading.Barrier(2), threading.Lock()
        self.tools = [self.edit, self.write, self.read, self.command, self.meet]

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace text."""
        text = (self.folder / path).read_text()
        with contextlib.suppress(threading.BrokenBarrierError):
            self.both.wait(self.overlap_s)
        with self.writing:
            return self.write(path, text.replace(old, new))

    def write(self, path: str, text: str) -> str:
        """Write a file."""
        (self.folder / path).write_text(text)
        return "written"

    def read(self, path: str) -> str:
        """Read a file."""
        return (self.folder / path).read_text()

    def command(self, line: str) -> str:
        """Run a command."""
        return str(subprocess.run(line, shell=True, cwd=self.folder).returncode)

    def meet(self, path: str) -> str:
        """End only if another call runs at the same time."""
        self.both.wait(PATIENCE_S)
        return "met"


def write(path, text="text"):
    return "write", {"path": path, "text": text}


def read(path):
    return "read", {"path": path}


TWO_EDITS = [
    ("edit", {"path": "a", "old": "one", "new": "1"}),
    ("edit", {"path": "./a", "old": "two", "new": "2"}),
]
FAILED_WRITE = [write("missing/config"), ("command", {"line": "touch deployed"})]


def test_two_edits_lose_one_without_the_adapter(run, folder):
    (folder / "a").write_text("one two")
    assert run(Files(folder, PATIENCE_S).tools, TWO_EDITS, None) == ["written"] * 2
    assert (folder / "a").read_text() in ("1 two", "one 2")


def test_two_edits_both_land(run, folder):
    (folder / "a").write_text("one two")
    assert run(Files(folder, 0.1).tools, [*TWO_EDITS, read("a")], EFFECTS)[2] == "1 2"


def test_a_command_follows_a_failed_write_without_the_adapter(run, folder):
    assert run(Files(folder).tools, FAILED_WRITE, None)[1] == "0"
    assert (folder / "deployed").exists()


def test_a_failed_write_skips_the_command(run, folder):
    failed, skipped = run(Files(folder).tools, FAILED_WRITE, EFFECTS)
    assert not failed.startswith(SKIPPED)
    assert skipped.startswith(SKIPPED)
    assert "write c0 failed" in skipped
    assert not (folder / "deployed").exists()


def test_calls_that_do_not_conflict_overlap(run, folder):
    calls = [("meet", {"path": "a"}), ("meet", {"path": "b"})]
    assert run(Files(folder).tools, calls, EFFECTS) == ["met", "met"]


@pytest.mark.parametrize("other", ["a/b", "./a/../a/b", "{folder}/a/b", "a", "~/x", None, "\ud800"])
async def test_a_write_waits_however_its_rival_names_the_file(folder, other):
    gate = Gate(EFFECTS, folder=folder)
    paths = [other and other.format(folder=folder), "a/b"]
    calls = [gate.call(f"c{n}", "write", {"path": path}) for n, path in enumerate(paths)]
    turn = gate.turn(calls)
    assert await turn.wait(calls[0]) is None
    turn.end(calls[0], "failed")
    assert (await turn.wait(calls[1])).text.startswith(SKIPPED)


def test_a_tool_that_declares_nothing_runs_alone(run, folder):
    calls = [write("a"), ("command", {"line": "sleep 0.05; cp a b"}), read("b")]
    assert run(Files(folder).tools, calls, EFFECTS) == ["written", "0", "text"]


@pytest.mark.parametrize("cap", [None, 1, 2])
def test_only_what_conflicts_is_skipped_under_any_cap(run, folder, cap):
    (folder / "a").write_text("old")
    invalid = ("write", {"path": "a"})
    calls = [read("none"), invalid, write("a"), write("a"), write("b"), read("a"), read("b")]
    results = run(Files(folder).tools, calls, EFFECTS, cap)
    assert [text.startswith(SKIPPED) for text in results[:4]] == [False, False, True, True]
    assert results[4:] == ["written", "old", "text"]


def test_the_framework_alone_judges_arguments_and_output(run):
    def read_output(size: int, path: list) -> str:
        """A name that the dispatcher reserves."""
        return "x" * size

    deep = []
    for _ in range(120):
        deep = [deep]
    calls = [("read_output", {"size": "300000", "path": path}) for path in (["a"], deep)]
    assert run([read_output], calls, {"read_output": WRITES}) == ["x" * 300_000] * 2


def test_a_server_orders_the_calls_and_times_none_out(folder, start):
    address = start("serve", "dispatcher", "--turn-call-timeout-ms", 1).address
    for run in FRAMEWORKS.values():
        (folder / "a").write_text("one two")
        calls = [*TWO_EDITS, read("a"), *FAILED_WRITE]
        results = run(Files(folder, 0.05).tools, calls, EFFECTS, 2, address=address)
        assert results[2] == "1 2"
        assert results[4].startswith(SKIPPED)


def test_a_servers_slots_and_the_frameworks_cannot_deadlock(folder, start):
    address = start("serve", "dispatcher", "--turn-max-parallel", 1).address
    tools, (first, second) = Files(folder, 0.05).tools, TWO_EDITS
    (folder / "a").write_text("one two")
    for _ in range(2):  # The server learns to start the slow edits first.
        calls = [write("b"), first, second]
        assert (
            FRAMEWORKS["ToolNode sync"](tools, calls, EFFECTS, 1, address=address)
            == ["written"] * 3
        )


def test_a_turn_may_be_wider_than_the_dispatchers_defaults(folder):
    calls = [write(f"file{n % 1000}", str(n)) for n in range(1001)]
    assert FRAMEWORKS["ToolNode"](Files(folder).tools, calls, EFFECTS) == ["written"] * 1001
    assert (folder / "file0").read_text() == "1000"


def test_a_turn_survives_a_new_server(folder, start):
    server, log = start("serve", "dispatcher"), []

    def step(n: int) -> str:
        """Note that it ran."""
        log.append(n)
        if n == 1:
            server.__exit__()
            start("serve", "dispatcher", listen=server.address)
        if n == 2:
            raise OSError("no room")
        return "ok"

    calls = [("step", {"n": n}) for n in range(4)]
    results = FRAMEWORKS["ToolNode"]([step], calls, {}, address=server.address)
    assert log == [0, 1, 2]
    assert results[3].startswith(SKIPPED)


def test_a_server_that_is_down_is_an_error_and_nothing_runs(folder, start):
    server = start("serve", "dispatcher")
    server.stop()
    for run in FRAMEWORKS.values():
        with pytest.raises(Exception, match=server.address) as caught:
            run(Files(folder).tools, [write("a"), write("b")], EFFECTS, address=server.address)
        assert (caught.value.__cause__ or caught.value).reason == Reason.UNAVAILABLE
    assert not list(folder.iterdir())


def test_one_gate_serves_many_threads_and_loops():
    gate = Gate({})

    async def turn():
        calls = [gate.call(f"c{n}", "step", {}) for n in range(2)]
        turn = gate.turn(calls)
        assert await turn.wait(calls[0]) is None
        turn.end(calls[0], "failed")
        return (await turn.wait(calls[1])).text

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(
            text.startswith(SKIPPED) for text in pool.map(asyncio.run, [turn() for _ in range(12)])
        )


def test_a_wrong_effect_or_option_is_named():
    with pytest.raises(TypeError, match="the effect of 'edit' cannot be"):
        Gate({"edit": {"write": "file:{path}"}})
    with pytest.raises(TypeError, match="there is no option adress"):
        Gate({}, adress="localhost:1")
    with pytest.raises(ToolwaveError, match="is no resource"):
        FRAMEWORKS["ToolNode"]([], [write("a"), write("b")], {"write": {"writes": "file:{path"}})
