"""The servicer's unary RPCs with no socket. grpcio-testing cannot drive an asyncio stream."""

import asyncio
import json
import types

import grpc
import grpc_testing
import pytest
from google.rpc import error_details_pb2, status_pb2

from tests.dispatcher.turns import chat, read, steps, write
from toolwave.common.settings_sources import load_settings
from toolwave.dispatcher.servicer import DispatcherServicer
from toolwave.local.server import dispatcher_service
from toolwave.v1 import dispatcher_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Dispatcher"]


class Aborted(Exception):
    pass


@pytest.fixture
async def invoke(folder):
    service = dispatcher_service(load_settings({"workspace": folder, "allow": "write"}))
    anyone = types.SimpleNamespace(principal=lambda _: "default")
    servicer, loop = DispatcherServicer(service, anyone), asyncio.get_running_loop()

    def blocking(method):
        async def abort(*status):
            raise Aborted(*status)

        def handler(request, context):
            work = method(
                request,
                types.SimpleNamespace(abort=abort, invocation_metadata=context.invocation_metadata),
            )
            try:
                return asyncio.run_coroutine_threadsafe(work, loop).result()
            except Aborted as aborted:
                context.set_code(aborted.args[0])
                context.set_details(aborted.args[1])
                context.set_trailing_metadata(aborted.args[2])

        return handler

    handlers = {name: blocking(getattr(servicer, name)) for name in SERVICE.methods_by_name}
    server = grpc_testing.server_from_dictionary(
        {SERVICE: types.SimpleNamespace(**handlers)}, grpc_testing.strict_real_time()
    )

    async def invoked(name, request):
        rpc = server.invoke_unary_unary(SERVICE.methods_by_name[name], (), request, None)
        return await asyncio.to_thread(rpc.termination)

    yield invoked
    await service.close()


async def test_a_failed_tool_is_a_result(invoke):
    batch = pb.Batch(turn_json=json.dumps(chat(write("a", "1"), read("absent"))))
    response, _, code, _ = await invoke("RunBatch", pb.RunBatchRequest(batch=batch))
    assert (code, response.ok) == (grpc.StatusCode.OK, False)
    assert [result.status for result in response.results] == [pb.STATUS_OK, pb.STATUS_FAILED]


async def test_a_plan_takes_the_callers_tools(invoke):
    batch = pb.Batch(turn_json=json.dumps(chat(*[("put", {"key": key}) for key in "aba"])))
    request = pb.PlanBatchRequest(batch=batch, tools=[pb.Tool(name="put", writes=["kv:{key}"])])
    response, *_ = await invoke("PlanBatch", request)
    assert [call.wave for call in response.calls] == [0, 0, 1]


@pytest.mark.parametrize(
    ("batch", "code", "reason"),
    [
        ({}, "INVALID_ARGUMENT", "EMPTY_BATCH"),
        ({"turn_json": "{"}, "INVALID_ARGUMENT", "INVALID_JSON"),
        ({"turn_json": "{}"}, "INVALID_ARGUMENT", "UNKNOWN_FORMAT"),
        ({"turn_json": "[" * 5000 + "]" * 5000}, "INVALID_ARGUMENT", "TOO_DEEP"),
        (
            {"run_tools_json": json.dumps(steps(*[read("a")] * 33))},
            "RESOURCE_EXHAUSTED",
            "TOO_LARGE",
        ),
    ],
)
async def test_a_refusal_is_a_status_with_a_reason(invoke, batch, code, reason):
    _, trailers, found, details = await invoke("RunBatch", pb.RunBatchRequest(batch=batch))
    status = status_pb2.Status.FromString(dict(trailers)["grpc-status-details-bin"])
    info = error_details_pb2.ErrorInfo()
    status.details[0].Unpack(info)
    assert (found.name, info.reason, info.domain) == (code, reason, "toolwave")
    assert status.message == details
