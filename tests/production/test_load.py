"""Callers who ask too much are refused at once, and the others go on. Logs and metrics show it."""

import asyncio
import json

import grpc
import psutil
import pytest

from tests.components import free_ports, open_url
from tests.dispatcher.turns import chat, steps
from tests.mcp.test_mounts import until
from tests.production.test_access import ALICE, BOB, reason, tokens, usable  # noqa: F401
from tests.production.test_once import Held
from toolwave.client import Dispatcher
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.v1.dispatcher_pb2_grpc import DispatcherStub

AS_ALICE = [("authorization", f"Bearer {ALICE}")]


@pytest.fixture
def serve(start, tokens):  # noqa: F811
    return lambda *flags, **options: start("serve", "--token-file", tokens, *flags, **options)


def peak_mib(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


async def test_limits_hold_for_each_principal(serve):
    held, [port] = Held(), free_ports(1)
    env = {"OTEL_METRICS_EXPORTER": "prometheus", "OTEL_EXPORTER_PROMETHEUS_PORT": str(port)}
    limits = ("--max-streams", 1, "--max-batches", 2, "--max-bytes", 1_000_000)
    server = serve(*limits, "--log-format", "json", env=env)
    turn, trace = chat(("hold", {"name": "a"})), "ab" * 16

    def scraped():
        with open_url(f"http://localhost:{port}/metrics") as reply:
            lines = [line for line in reply.read().decode().splitlines() if line[0] != "#"]
        return {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}

    async with Dispatcher(server.address, token=ALICE, tools=held.tools) as d:
        assert await reason(d.run_turn(chat(("hold", {"name": "x" * 1_000_000})))) == "OVERLOADED"
        parent = f"00-{trace}-{'cd' * 8}-01"
        runs = [
            asyncio.create_task(d.run_batch(turn=turn, traceparent=parent, session="a\nb"))
            for _ in "12"
        ]
        await until(lambda: len(held.runs) == 2)
        assert await reason(d.run_turn(turn)) == "OVERLOADED"
        assert not await usable(server.address, token=ALICE)
        assert await usable(server.address, token=BOB)
        metrics = scraped()
        assert (metrics["toolwave_open_batches"], metrics["toolwave_overloaded_total"]) == (
            "2.0",
            "3.0",
        )
        held.go.set()
        assert all(result.ok for result in await asyncio.gather(*runs))
        assert (await d.run_batch(turn=turn)).ok
    await until(lambda: "gen_ai_client_operation_duration_seconds_count" in scraped())
    await until(lambda: scraped()["toolwave_open_bytes"] == "0.0")
    lines = [json.loads(line) for line in server.log.splitlines()]
    traced = [
        (line["principal"], line["session"]) for line in lines if line.get("trace_id") == trace
    ]
    assert traced == [("alice", "a\nb")] * 2


async def test_a_client_that_stops_reading_is_cut_off(serve):
    server = serve("--stall-timeout-ms", 3000, "--max-streams", 1)
    turn = json.dumps({"role": "assistant", "content": "x" * 1_000_000})
    before = peak_mib(server)
    async with grpc.aio.insecure_channel(server.address) as channel:
        call = DispatcherStub(channel).Connect(metadata=AS_ALICE)
        await call.write(pb.ConnectRequest(register=pb.Register()))

        async def flood():
            for key in range(2000):
                start = pb.StartBatch(batch_key=key, batch=pb.Batch(turn_json=turn))
                await call.write(pb.ConnectRequest(starts=[start]))

        flooding = asyncio.create_task(flood())
        assert await usable(server.address, token=BOB)
        async with asyncio.timeout(60):
            while not await usable(server.address, token=ALICE):
                await asyncio.sleep(0.2)
        flooding.cancel()
        await asyncio.gather(flooding, return_exceptions=True)
    assert peak_mib(server) - before < 200
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (lambda: "x" * 2**26, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (lambda: "[" * 1_000_000, grpc.StatusCode.INVALID_ARGUMENT),
        (lambda: "[" * 20_000_000, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (lambda: "[" + "[]," * 20_000_000 + "0]", grpc.StatusCode.RESOURCE_EXHAUSTED),
        (lambda: "[" + '"",' * 20_000_000 + "0]", grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
    ids=["large", "deep", "deeper", "many lists", "many strings"],
)
async def test_a_hostile_message_costs_little(serve, text, code):
    server = serve()
    before, process = peak_mib(server), psutil.Process(server.process.pid)
    spent_s = process.cpu_times().user
    async with grpc.aio.insecure_channel(server.address) as channel:
        request = pb.RunBatchRequest(batch=pb.Batch(turn_json=text()))
        assert await DispatcherStub(channel).RunBatch(request, metadata=AS_ALICE).code() == code
    assert peak_mib(server) - before < 500
    assert process.cpu_times().user - spent_s < 5
    assert await usable(server.address, token=BOB)


async def test_punctuation_within_text_is_not_counted_as_values(connect, folder):
    content = '{"a\\\\": [1, 2]},\n' * 1_000_000
    assert (
        await (await connect()).run_tools(steps(("write", {"file_path": "a", "content": content})))
    )["ok"]
    assert (folder / "a").read_text() == content
