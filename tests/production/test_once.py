"""`request_id`, and clients that carry on when a connection or a server is lost."""

import asyncio
import json
import os

import pytest

from tests.dispatcher.test_streams import chat_events, flow
from tests.dispatcher.turns import (
    bash,
    chat,
    messages,
    read,
    responses,
    statuses,
    step,
    steps,
    texts,
    write,
)
from tests.mcp.test_mounts import until
from tests.processes import toolwave
from tests.production.relay import Relay
from toolwave.client import CancelToken, Dispatcher, ToolwaveError, tool

TALLY = bash("echo x >> tally; until test -e go; do sleep 0.02; done; echo first")


@pytest.fixture
def serve(start, folder):
    flags = ("--workspace", folder, "--allow", "write,shell", "--lease-ms", 1500)
    return lambda *more, **options: start("serve", *flags, *more, **options)


class Held:
    """A tool that counts its runs, and waits to be let go."""

    def __init__(self):
        self.runs, self.go = [], asyncio.Event()

    @tool(writes="thing:{name}")
    async def hold(self, name: str) -> str:
        self.runs.append(name)
        await self.go.wait()
        return f"held {name}"

    @tool(writes="thing:{name}")
    async def quick(self, name: str) -> str:
        self.runs.append(name)
        return f"did {name}"

    @property
    def tools(self):
        return [self.hold, self.quick]


async def test_join_replay_and_refuse(each_store, serve, folder):
    batch = steps(TALLY, bash("seq 5000"))
    async with Dispatcher(serve().address) as one, Dispatcher(serve().address) as other:
        runs = [
            asyncio.create_task(d.run_batch(steps=batch, request_id="r")) for d in (one, one, other)
        ]
        await until((folder / "tally").exists)
        with pytest.raises(ToolwaveError) as refused:
            await other.run_tools(steps(read("a")), request_id="r")
        assert refused.value.reason == "REQUEST_ID_REUSED"
        (folder / "go").touch()
        first, *joined = await asyncio.gather(*runs)
        assert first.ok
        assert joined == [first, first]
        assert await other.run_tools(batch, request_id="r") == first.answer
        for d in (one, other):
            assert await d.read_output(first.calls[1].output_handle, 0, 4) == "1\n2\n"
    assert (folder / "tally").read_text() == "x\n"


def test_the_command_runs_an_id_once(folder):
    batch = json.dumps(steps(bash("echo x >> tally; date +%N")))
    first, again = (
        toolwave("run", "-", "--request-id", "r", input=batch, cwd=folder) for _ in "12"
    )
    assert (first.returncode, first.stdout) == (0, again.stdout)
    assert (folder / "tally").read_text() == "x\n"


@pytest.mark.parametrize("request_id", [None, "mine"])
async def test_f6_a_dropped_connection_repeats_nothing(each_store, serve, folder, request_id):
    held = Held()
    batch = [
        step(("quick", {"name": "a"})),
        step(TALLY),
        step(("hold", {"name": "b"})),
        step(bash("cat >> later", stdin={"$from": 1}), after=2),
        step(("quick", {"name": "c"}), after=3),
    ]
    async with (
        Relay(serve().address, serve().address) as relay,
        Dispatcher(relay.address, tools=held.tools) as d,
    ):
        running = asyncio.create_task(
            d.run_batch(turn=chat(("run_tools", {"steps": batch})), request_id=request_id)
        )
        await until((folder / "tally").exists)
        relay.drop()
        await until(lambda: relay.connections > 1)
        (folder / "go").touch()
        await until(lambda: "b" in held.runs)
        relay.drop()
        await until(lambda: relay.connections > 2)
        await asyncio.sleep(0.2)
        held.go.set()
        result = json.loads(texts(await running)[0])
    assert [s["summary"] for s in result["steps"]] == [
        "did a",
        "first\n",
        "held b",
        "(no output)",
        "did c",
    ]
    assert held.runs == ["a", "b", "c"]
    assert (folder / "tally").read_text() == "x\n"
    assert (folder / "later").read_text() == "first\n"


async def test_f6_a_tool_that_times_out_is_not_run_again(connect):
    lines = []

    @tool
    async def append() -> None:
        lines.append("x")
        raise TimeoutError

    assert statuses(await (await connect(append)).run_batch(turn=chat(("append", {})))) == [
        "failed"
    ]
    assert lines == ["x"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_dead_servers_started_calls_are_unknown(each_store, serve, folder, streamed):
    held, first = Held(), serve()
    calls = [("quick", {"name": "a"}), read("tally"), TALLY, write("z", "1"), read("tally")]
    turn = flow(*chat_events(calls, "normal")) if streamed else chat(*calls)
    async with (
        Relay(first.address, serve().address) as relay,
        Dispatcher(relay.address, tools=held.tools) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=turn))
        await until((folder / "tally").exists)
        first.process.kill()
        result = await running
    assert statuses(result) == ["ok", "unknown", "unknown", "skipped", "ok"]
    assert (held.runs, texts(result)[4]) == (["a"], "x\n")


async def test_a_server_with_another_store_repeats_nothing(serve, folder, tmp_path, state_dir):
    first = serve()
    env = {
        "TOOLWAVE_STATE_DIR": str(tmp_path / "other"),
        "TOOLWAVE_TOKEN": (state_dir / "token").read_text(),
    }
    async with (
        Relay(first.address, serve(env=env).address) as relay,
        Dispatcher(relay.address) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=chat(TALLY)))
        await until((folder / "tally").exists)
        first.process.kill()
        assert statuses(await running) == ["unknown"]
    assert (folder / "tally").read_text() == "x\n"


async def test_a_new_process_carries_on_without_repeating(each_store, serve):
    held, server = Held(), serve()
    turn = chat(("quick", {"name": "a"}), ("hold", {"name": "a"}), ("quick", {"name": "a"}))
    async with (
        Relay(server.address) as relay,
        Dispatcher(relay.address, tools=held.tools, reconnect_s=0) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=turn, request_id="r", on_failure="continue"))
        await until(lambda: len(held.runs) == 2)
        relay.drop()
        await running
    async with Dispatcher(server.address, tools=held.tools) as d:
        result = await d.run_batch(turn=turn, request_id="r", on_failure="continue")
    assert (statuses(result), len(held.runs)) == (["ok", "unknown", "ok"], 3)


async def test_a_nested_batch_under_an_exclusive_tool_carries_on(serve):
    held = Held()

    @tool(exclusive=True)
    async def outer() -> str:
        return (await d.run_tools(steps(("hold", {"name": "a"}))))["steps"][0]["summary"]

    async with (
        Relay(serve().address) as relay,
        Dispatcher(relay.address, tools=[outer, *held.tools]) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=chat(("outer", {})), session="s"))
        await until(lambda: held.runs)
        relay.drop()
        await until(lambda: relay.connections > 1)
        await asyncio.sleep(0.2)
        held.go.set()
        assert (texts(await running), held.runs) == (["held a"], ["a"])


@pytest.mark.parametrize("shape", [chat, responses, messages, steps])
async def test_with_no_server_left_every_call_is_answered(serve, shape):
    held, server, token = Held(), serve(), CancelToken()
    batch = shape(*[(name, {"name": "a"}) for name in ("quick", "hold", "quick")], ("nope", {}))
    async with Dispatcher(server.address, tools=held.tools) as d:
        given = {"steps" if shape is steps else "turn": batch}
        running = asyncio.create_task(d.run_batch(**given, cancel=token))
        await until(lambda: len(held.runs) == 2)
        server.process.kill()
        server.process.wait()
        token.cancel()
        result = await running
    assert statuses(result) == ["ok", "unknown", "cancelled", "invalid"]
    answer = json.dumps(result.answer)
    assert answer.index("did a") < answer.index("may have had") < answer.index("never started")


async def test_draining_and_ageing_move_a_client_with_nothing_lost(serve):
    held, first, second = Held(), serve(), serve("--max-stream-age-ms", 300)
    quick = chat(("quick", {"name": "q"}))
    async with (
        Relay(first.address, second.address) as relay,
        Dispatcher(relay.address, tools=held.tools) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=chat(("hold", {"name": "a"}))))
        await until(lambda: held.runs)
        first.process.terminate()
        async with asyncio.timeout(60):
            while relay.connections < 6:
                assert (await d.run_batch(turn=quick)).ok
        assert first.process.poll() is None
        held.go.set()
        assert (await running).ok
        assert await asyncio.to_thread(first.process.wait, 30) == 0


@pytest.mark.components
async def test_with_the_store_down_only_named_batches_are_refused(serve, valkey):
    async with Dispatcher(serve("--valkey-url", valkey.url).address) as d:
        assert (await d.run_tools(steps(write("a", "1")), request_id="1"))["ok"]
        valkey.kill()
        with pytest.raises(ToolwaveError) as refused:
            await d.run_tools(steps(write("a", "2")), request_id="2")
        assert refused.value.reason == "STORE_UNAVAILABLE"
        assert (await d.run_tools(steps(write("a", "3")), session="s"))["ok"]
        assert (await d.run_batch(turn=flow(*chat_events([write("b", "4")], "normal")))).ok
        valkey.start()
        assert (await d.run_tools(steps(write("a", "2")), request_id="2"))["ok"]


async def test_a_cancel_after_a_reconnect_stops_the_servers_call(each_store, serve, folder):
    token = CancelToken()
    async with Relay(serve().address, serve().address) as relay, Dispatcher(relay.address) as d:
        turn = chat(bash("echo $$ > pid; exec sleep 60"))
        running = asyncio.create_task(d.run_batch(turn=turn, cancel=token))
        await until(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
        relay.drop()
        await until(lambda: relay.connections > 1)
        await d.plan(turn=turn)
        token.cancel()
        assert statuses(await running) == ["cancelled"]
        assert not os.path.exists(f"/proc/{int((folder / 'pid').read_text())}")


async def test_a_server_that_lacks_the_tool_still_reports_its_run(serve, start, folder):
    async with (
        Relay(serve().address, start("serve").address) as relay,
        Dispatcher(relay.address) as d,
    ):
        running = asyncio.create_task(d.run_batch(turn=chat(TALLY)))
        await until((folder / "tally").exists)
        relay.drop()
        await until(lambda: relay.connections > 1)
        (folder / "go").touch()
        assert texts(await running) == ["first\n"]
