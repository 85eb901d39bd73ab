"""One set of scenarios, with the same results from every client on a real server.

A file names its `calls` as [tool, arguments], and the `shape` of turn to put them in. `player.py`
describes the rest. In arguments, "LARGE" stands for six million characters.
"""

import asyncio
import json
import sys
from pathlib import Path

import grpc
import pytest
import trustme

from tests.components import free_ports, installed
from tests.dispatcher import turns
from tests.dispatcher.test_streams import chat_events
from tests.processes import ROOT
from tests.production.relay import Relay
from tests.production.test_access import pem_files
from toolwave.v1 import dispatcher_pb2 as pb

HERE = Path(__file__).parent
TOOLS = [
    {"name": "save", "writes": ["thing:{name}"]},
    {"name": "load", "reads": ["thing:{name}"]},
    {"name": "alone", "exclusive": True},
    {"name": "subagent"},
]
SHAPES = {
    "chat": lambda calls: {"turn": turns.chat(*calls)},
    "responses": lambda calls: {"turn": turns.responses(*calls)},
    "anthropic": lambda calls: {"turn": turns.messages(*calls)},
    "steps": lambda calls: {"steps": turns.steps(*calls)},
    "tasks": lambda calls: {"tasks": [arguments for _, arguments in calls]},
    "stream": lambda calls: {"stream": list(chat_events(calls, "normal"))},
    "cut stream": lambda calls: {"stream": list(chat_events(calls, None))},
}


@pytest.fixture(
    params=[
        "python",
        *(pytest.param(n, marks=pytest.mark.components) for n in ("go", "typescript")),
    ]
)
def play(request):
    command = {
        "python": lambda: [sys.executable, HERE / "player.py"],
        "go": lambda: [installed("bin/go-player")],
        "typescript": lambda: ["node", ROOT / "clients/typescript/build/test/player.js"],
    }[request.param]()

    async def played(address, scenario, signals=None):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*command, address, limit=2**26, **pipes)
        process.stdin.write(json.dumps({"tools": TOOLS} | scenario).encode())
        process.stdin.close()
        async for line in process.stdout:
            if "signal" in (said := json.loads(line)):
                signals[said["signal"]]()
        assert await process.wait() == 0
        return said

    return played


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        pytest.param(path, shape, id=f"{path.stem}, {shape}")
        for path in sorted(HERE.glob("scenarios/*.json"))
        for shape in json.loads(path.read_text()).get("shapes", ["chat"])
    ],
)
async def test_scenario(play, shared_server, start, path, shape):
    text = path.read_text()
    scenario = json.loads(text.replace("LARGE", "é" * 6_000_000))
    expected = scenario.pop("expect")
    scenario |= SHAPES[shape]([tuple(call) for call in scenario.pop("calls")])
    server = start("serve", "dispatcher") if '"kill"' in text else shared_server
    async with Relay(server.address) as relay:
        result = await play(
            relay.address, scenario, {"drop": relay.drop, "kill": server.process.kill}
        )
    if "error" in expected:
        assert result["error"] == expected["error"]
        return
    assert [call["status"] for call in result["calls"]] == expected["statuses"], result
    assert result["ok"] == (set(expected["statuses"]) == {"ok"})
    assert result["runs"] == expected.get("runs", [])
    answer, at = json.dumps(result["answer"], ensure_ascii=False), 0
    for call, part in zip(result["calls"], expected["texts"], strict=True):
        assert part in call["text"]
        at = answer.index(json.dumps(call["text"], ensure_ascii=False), at) + 1
    assert expected.get("chars") in (None, [call["chars"] for call in result["calls"]])


async def test_a_server_that_is_down_or_refuses_the_token(play, shared_server, monkeypatch):
    down = f"127.0.0.1:{free_ports(1)[0]}"
    result = await play(down, {"turn": turns.chat(), "reconnect_s": 0})
    assert (result["error"], down in result["message"]) == ("UNAVAILABLE", True)
    monkeypatch.setenv("TOOLWAVE_TOKEN", "wrong")
    result = await play(shared_server.address, {"turn": turns.chat()})
    assert (result["error"], "TOOLWAVE_TOKEN" in result["message"]) == ("UNAUTHENTICATED", True)


async def test_a_server_that_is_too_old(play):
    async def connect(requests, context):
        await context.send_initial_metadata((("toolwave-stream", "open"),))
        async for _ in requests:
            yield pb.ConnectResponse(registered={"policy": "no revision"}).SerializeToString()

    handlers = {"Connect": grpc.stream_stream_rpc_method_handler(connect)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("toolwave.v1.Dispatcher", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    result = await play(f"127.0.0.1:{port}", {"turn": turns.chat()})
    await server.stop(0)
    assert (result["error"], "upgrade" in result["message"]) == ("SERVER_TOO_OLD", True)


async def test_mutual_tls_and_trace_context(play, start, tmp_path, monkeypatch):
    own = pem_files(tmp_path, trustme.CA(), "both", "127.0.0.1")
    flags = ("--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", own.ca)
    server = start("serve", "dispatcher", *flags, "--log-format", "json")
    for name, path in zip(("TLS_CA", "CLIENT_CERT", "CLIENT_KEY"), own, strict=True):
        monkeypatch.setenv(f"TOOLWAVE_{name}", str(path))
    scenario = {"turn": turns.chat(("load", {})), "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    assert (await play(server.address, scenario))["ok"]
    assert f'"trace_id":"{"ab" * 16}"' in server.log


@pytest.mark.parametrize(
    ("named", "host", "error"),
    [
        ("localhost", "localhost", None),
        ("127.0.0.1", "127.0.0.1", None),
        ("127.0.0.2", "127.0.0.1", "UNAVAILABLE"),
        ("localhost", "127.0.0.1", "UNAVAILABLE"),
        # What the TypeScript client sends in its handshake with an IP address.
        ("ip-address.invalid", "127.0.0.1", "UNAVAILABLE"),
    ],
)
async def test_a_certificate_must_name_the_host(
    play, start, tmp_path, monkeypatch, named, host, error
):
    own = pem_files(tmp_path, trustme.CA(), "server", named)
    server = start("serve", "dispatcher", "--tls-cert", own.cert, "--tls-key", own.key)
    monkeypatch.setenv("TOOLWAVE_TLS_CA", str(own.ca))
    address = server.address.replace("127.0.0.1", host)
    result = await play(address, {"turn": turns.chat(("load", {})), "reconnect_s": 0})
    assert result.get("error") == error, result
