"""Tokens, principals and TLS."""

import asyncio
import json
import ssl
import urllib.error
import urllib.request

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.budget.backend import Backend
from tests.components import free_ports
from tests.dispatcher.turns import bash, chat, read, statuses, steps, texts
from tests.processes import refusal, toolwave
from toolwave.client import Budget, Dispatcher, Tls, ToolwaveError, tool
from toolwave.v1 import budget_pb2, dispatcher_pb2
from toolwave.wire.budget_link import RemoteBudget

ALICE, BOB, LATER = "a" * 20, "b" * 20, "c" * 20


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(f"# ours\nalice {ALICE}\nbob {BOB}\n")
    return path


async def reason(work):
    try:
        await work
    except ToolwaveError as error:
        return error.reason
    return None


async def usable(address, **options):
    async def work():
        async with Dispatcher(address, **options) as d:
            await d.run_turn(chat())

    return await reason(work()) is None


@pytest.mark.parametrize("token", [None, "Bearer wrong", "Bearer ", f"Basic {ALICE}"])
async def test_every_rpc_but_health_wants_the_token(start, tokens, token):
    services = [
        *dispatcher_pb2.DESCRIPTOR.services_by_name.values(),
        *budget_pb2.DESCRIPTOR.services_by_name.values(),
    ]
    methods = [f"/{s.full_name}/{m.name}" for s in services for m in s.methods]
    methods.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    metadata = [("authorization", token)] if token else []
    async with grpc.aio.insecure_channel(start("serve", "--token-file", tokens).address) as channel:
        for method in methods:
            assert (
                await channel.unary_unary(method)(b"", metadata=metadata).code()
                == grpc.StatusCode.UNAUTHENTICATED
            )
        assert (
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        ).status == 1


async def test_principals_are_kept_apart_and_rotation_loses_nothing(
    each_store, start, tokens, folder
):
    server = start("serve", "--token-file", tokens, "--workspace", folder, "--allow", "shell")
    address, batch = server.address, steps(bash("date +%N; seq 9000"))
    asked = budget_pb2.ModelRequest(session="s", model="m", context_tokens=5)
    budget = RemoteBudget(address, ALICE)
    await budget.check_budget(budget_pb2.CheckBudgetRequest(request=asked))
    asked.principal = "bob"
    assert (
        await reason(budget.check_budget(budget_pb2.CheckBudgetRequest(request=asked)))
        == "INVALID_REQUEST"
    )
    await budget.close()
    async with Dispatcher(address, token=ALICE) as alice, Dispatcher(address, token=BOB) as bob:
        first = await alice.run_batch(steps=batch, request_id="r")
        handle = first.calls[0].output_handle
        assert await reason(bob.read_output(handle)) == "OUTPUT_NOT_FOUND"
        assert statuses(await bob.run_batch(steps=steps(("read_output", {"handle": handle})))) == [
            "failed"
        ]
        assert texts(await bob.run_batch(steps=batch, request_id="r")) != texts(first)
        async with Budget(address, token=BOB) as bobs:
            assert await reason(bobs.report("s")) == "SESSION_NOT_FOUND"
            assert not (await bobs.report()).sessions

        tokens.write_text("half a li")
        await asyncio.sleep(0.6)
        assert await usable(address, token=ALICE)
        assert "the earlier tokens still hold: line 1" in server.log
        tokens.write_text(f"alice {LATER}\nbob {BOB}\n")
        await asyncio.sleep(1.1)
        assert await reason(alice.run_tools(batch)) == "UNAUTHENTICATED"
    async with Dispatcher(address, token=LATER) as alice, Budget(address, token=LATER) as budget:
        assert await alice.run_batch(steps=batch, request_id="r") == first
        assert await alice.read_output(handle)
        assert (await budget.report("s")).sessions
    tokens.write_text("# nobody")
    await asyncio.sleep(0.6)
    assert not await usable(address, token=LATER)


async def test_one_principals_session_holds_up_no_others(start, tokens):
    both = asyncio.Barrier(2)

    @tool(exclusive=True)
    async def meet() -> None:
        await both.wait()

    async def run(token):
        async with Dispatcher(address, token=token, tools=[meet]) as d:
            return await d.run_batch(turn=chat(("meet", {})), session="s", call_timeout_ms=20_000)

    address = start("serve", "--token-file", tokens).address
    assert all(result.ok for result in await asyncio.gather(run(ALICE), run(BOB)))


async def test_tools_cannot_read_the_servers_secrets(start, tokens, folder):
    flags = ("serve", "--workspace", folder, "--allow", "shell", "--token-file")
    server = start(*flags, tokens, env={"TOOLWAVE_AGENT_KEY": "SECRET"})
    pid = server.process.pid
    looks = [f"cat {tokens}", f"cat /proc/{pid}/environ", f"cat /proc/{pid}/task/*/environ", "env"]
    async with Dispatcher(server.address, token=ALICE) as d:
        result = await d.run_batch(steps=steps(*map(bash, looks), read(tokens)))
    assert statuses(result) == ["failed", "failed", "failed", "ok", "invalid"]
    assert not [text for text in texts(result) if "SECRET" in text or BOB in text]
    assert "shell commands could read" in refusal(
        toolwave(*flags, tokens.rename(folder / "tokens"))
    )


def pem_files(folder, authority, name, host):
    issued = authority.issue_cert(host, common_name=name)
    tls = Tls(*(folder / f"{name}.{kind}" for kind in ("ca", "crt", "key")))
    for blob, path in zip(
        (authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem), tls, strict=True
    ):
        blob.write_to_path(path)
    return tls


async def test_tls_with_a_renewed_certificate(start, tmp_path):
    own = pem_files(tmp_path, trustme.CA(), "server", "127.0.0.1")
    address = start("serve", "--tls-cert", own.cert, "--tls-key", own.key).address
    assert await usable(address, tls=Tls(own.ca))
    assert not await usable(address)
    assert not await usable(address, tls=True)
    assert not await usable(address, tls=Tls(own.ca), token="wrong")
    pem_files(tmp_path, trustme.CA(), "server", "127.0.0.1")
    assert await usable(address, tls=Tls(own.ca))

    other = pem_files(tmp_path, trustme.CA(), "other", "127.0.0.1")
    assert "is the key of" in refusal(
        toolwave("serve", "--tls-cert", own.cert, "--tls-key", other.key)
    )
    assert "needs both" in refusal(toolwave("serve", "--tls-cert", own.cert))


async def test_mutual_tls_names_the_principal(start, tmp_path, tokens, monkeypatch):
    authority, [port] = trustme.CA(), free_ports(1)
    own, alice = (pem_files(tmp_path, authority, name, "127.0.0.1") for name in ("server", "alice"))
    stranger = pem_files(tmp_path, trustme.CA(), "stranger", "127.0.0.1")._replace(ca=own.ca)
    flags = ("--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", own.ca)
    address = start(
        "serve", *flags, "--token-file", tokens, "--health-listen", f"127.0.0.1:{port}"
    ).address
    assert not await usable(address, tls=Tls(own.ca), token=ALICE)
    assert not await usable(address, tls=stranger)
    async with Dispatcher(address, tls=alice) as d:
        await d.run_turn(chat(), request_id="r")
    for name, path in zip(("TLS_CA", "CLIENT_CERT", "CLIENT_KEY"), own, strict=True):
        monkeypatch.setenv(f"TOOLWAVE_{name}", str(path))
    async with Dispatcher(address, token=ALICE) as d:
        assert await reason(d.run_turn(chat(read("a")), request_id="r")) == "REQUEST_ID_REUSED"
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        assert (
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        ).status == 1


async def test_the_proxy_with_tls_and_principals(start, tmp_path, tokens):
    own = pem_files(tmp_path, trustme.CA(), "server", "127.0.0.1")
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=own.ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

    def post(token):
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
        url = f"https://{proxy.address}/v1/chat/completions"
        try:
            with opener.open(
                urllib.request.Request(url, body, {"X-Toolwave-Token": token})
            ) as reply:
                return reply.status
        except urllib.error.HTTPError as error:
            return error.code

    async with Backend() as backend:
        flags = ("--tls-cert", own.cert, "--tls-key", own.key, "--token-file", tokens)
        proxy = start("proxy", "--upstream", backend.url, *flags)
        assert [await asyncio.to_thread(post, token) for token in ("wrong", ALICE)] == [401, 200]
    assert proxy.stop() == 0
    address = start("serve", "budget", "--token-file", tokens).address
    for token, count in ((ALICE, 1), (BOB, 0)):
        async with Budget(address, token=token) as budget:
            assert len((await budget.report()).sessions) == count
