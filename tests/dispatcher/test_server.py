"""`toolwave serve`, as a client in any language meets it."""

import asyncio
import json
import signal
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.dispatcher.turns import bash, chat, read, statuses, step, steps, write
from tests.processes import refusal, toolwave, wait_for
from tests.shell.harness import processes_in, until
from toolwave.client import Dispatcher, Reason, ToolwaveError, tool
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.v1.dispatcher_pb2_grpc import DispatcherStub


@pytest.fixture
def server(start, folder):
    return start("serve", "--workspace", folder, "--allow", "write,shell")


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def token(server, state_dir):
    return [("authorization", f"Bearer {(state_dir / 'token').read_text().strip()}")]


def request(*calls):
    return pb.RunBatchRequest(batch=pb.Batch(run_tools_json=json.dumps(steps(*calls))))


def test_run_batch_list_tools_and_read_output(channel, token):
    stub = DispatcherStub(channel)
    listed = stub.ListTools(pb.ListToolsRequest(), metadata=token)
    assert {"bash", "run_tools"} < {tool.name for tool in listed.tools}
    response = stub.RunBatch(request(bash("seq 100000")), metadata=token)
    assert response.ok
    asked = pb.ReadOutputRequest(handle=response.results[0].output_handle, offset=2, limit=4)
    assert stub.ReadOutput(asked, metadata=token).text == "2\n3\n"
    with pytest.raises(grpc.RpcError) as refused:
        stub.ReadOutput(pb.ReadOutputRequest(handle="none"), metadata=token)
    assert refused.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_every_rpc_but_health_needs_the_token(channel, folder, state_dir, metadata):
    assert (state_dir / "token").stat().st_mode & 0o777 == 0o600
    stub = DispatcherStub(channel)
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    for call in [
        lambda: stub.RunBatch(request(write("a", "1")), metadata=metadata),
        lambda: stub.PlanBatch(pb.PlanBatchRequest(), metadata=metadata),
        lambda: stub.ListTools(pb.ListToolsRequest(), metadata=metadata),
        lambda: stub.ReadOutput(pb.ReadOutputRequest(), metadata=metadata),
        lambda: next(stub.Connect(iter([pb.ConnectRequest(register={})]), metadata=metadata)),
        lambda: next(reflect(iter([reflection_pb2.ServerReflectionRequest()]), metadata=metadata)),
    ]:
        with pytest.raises(grpc.RpcError) as refused:
            call()
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert not list(folder.iterdir())
    asked = health_pb2.HealthCheckRequest(service="toolwave.v1.Dispatcher")
    answer = health_pb2_grpc.HealthStub(channel).Check(asked)
    assert answer.status == answer.SERVING


def test_cancelling_the_rpc_interrupts_the_batch(channel, token, folder):
    call = DispatcherStub(channel).RunBatch.future(
        request(bash("touch began; sleep 300")), metadata=token
    )
    wait_for((folder / "began").exists)
    call.cancel()
    wait_for(lambda: not processes_in(folder))
    assert DispatcherStub(channel).RunBatch(request(bash("true")), metadata=token).ok


def test_a_stream_must_register_first(channel, token):
    with pytest.raises(grpc.RpcError, match="register") as refused:
        next(
            DispatcherStub(channel).Connect(iter([pb.ConnectRequest(cancels=[1])]), metadata=token)
        )
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_one_stream_cannot_answer_for_another(server, channel, token):
    started, release = asyncio.Event(), asyncio.Event()

    @tool(read_only=True)
    async def slow() -> str:
        started.set()
        await release.wait()
        return "its own"

    async with Dispatcher(server.address, tools=[slow]) as d:
        running = asyncio.create_task(d.run_turn(chat(("slow", {}))))
        await started.wait()
        others = [pb.ToolResult(call_key=n << 24, text="another's") for n in range(4)]
        messages = iter([pb.ConnectRequest(register={}, results=others)])
        list(DispatcherStub(channel).Connect(messages, metadata=token))
        release.set()
        assert (await running)[1]["content"] == "its own"


async def test_shutdown_finishes_open_batches_and_refuses_new_ones(server, folder):
    async with Dispatcher(server.address, reconnect_s=0) as d:
        waits = bash("touch began; until [ -e go ]; do sleep 0.02; done")
        running = asyncio.create_task(d.run_batch(turn=chat(waits, write("a", "1"))))
        await until((folder / "began").exists)
        server.process.send_signal(signal.SIGTERM)
        await until(lambda: "finishing the open batches" in server.log)
        with pytest.raises(ToolwaveError, match="shutting down") as refused:
            await d.run_turn(chat(write("b", "1")))
        assert refused.value.reason == Reason.UNAVAILABLE
        (folder / "go").touch()
        assert statuses(await running) == ["ok", "ok"]
        assert await asyncio.to_thread(server.process.wait, 30) == 0
    assert "Traceback" not in server.log


async def test_serve_allows_nothing_by_default_and_hides_its_token(start, folder, state_dir):
    async with Dispatcher(start("serve", "--workspace", folder).address) as d:
        result = await d.run_batch(steps=steps(write("a", "1"), bash("true")))
        assert statuses(result) == ["invalid", "invalid"]
    async with Dispatcher(start("serve", "--workspace", folder, "--allow", "shell").address) as d:
        result = await d.run_batch(
            steps=steps(bash(f"cat {state_dir}/token"), read(state_dir / "token"))
        )
        assert statuses(result) == ["failed", "invalid"]


def test_serve_refuses_what_is_unsafe_or_taken(server):
    assert "--plaintext" in refusal(toolwave("serve", "--listen", "0.0.0.0:0"))
    assert "in use" in refusal(toolwave("serve", "--listen", server.address))
    assert "cannot be /" in refusal(toolwave("serve", "--workspace", "/"))


@pytest.mark.components
def test_grpcurl_runs_a_batch_by_reflection_alone(server, token):
    def grpcurl(*arguments):
        command = ["grpcurl", "-plaintext", "-H", ": ".join(token[0]), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert "toolwave.v1.Dispatcher" in grpcurl(server.address, "list").stdout
    batch = json.dumps(steps(write("a", "hello"), step(bash("cat a"), after=0)))
    method = (server.address, "toolwave.v1.Dispatcher/RunBatch")
    done = grpcurl("-d", json.dumps({"batch": {"run_tools_json": batch}}), *method)
    assert json.loads(done.stdout)["results"][1]["text"] == "hello"
    assert "InvalidArgument" in grpcurl("-d", "{}", *method).stderr


def test_a_client_leaves_nothing_behind_for_the_next_event_loop(server, caplog):
    async def once():
        async with Dispatcher(server.address) as dispatcher:
            assert (await dispatcher.run_tools(steps(write("a", "1"))))["ok"]

    for _ in range(40):
        asyncio.run(once())
    assert not caplog.records
