"""The proxy as HTTP: what goes through, what waits, and what breaks."""

import asyncio
import gzip
import io
import json
import socket
import ssl

import aiohttp
import anthropic
import openai
import pytest
import trustme
from aiohttp import web

from tests.budget.agent import CHAT, user
from tests.budget.backend import chunk, sse
from tests.processes import refusal, toolwave
from tests.shell.harness import until

HELLO = user("hello")
TOKEN, END = sse(chunk({"content": "a"})), sse(chunk(finish="stop"))


def pause(seconds):
    return lambda seen: asyncio.sleep(seconds)


async def test_bytes_and_headers_pass_untouched(proxy, backend):
    odd = [b": hi\r\n\r\nda", b'ta:{"choices" : []}\r\n\r', b"\n" + TOKEN + b"data: [DONE]\n\n"]
    backend.script = lambda seen: odd
    agent = await proxy()
    body = b'{"stream" :true,  "messages":[{"role":"user","content":"\\u00e9"}], "n":1.0}'
    headers = {"Authorization": "Bearer key", "X-Own": "1", "X-Toolwave-Session": "s"}
    async with agent.http.post(f"{CHAT}?a=%20b", data=body, headers=headers) as reply:
        assert await reply.read() == b"".join(odd)
    (seen,) = backend.seen
    assert (seen.path, seen.body) == (f"{CHAT}?a=%20b", body)
    assert (seen.headers["Authorization"], seen.headers["X-Own"]) == ("Bearer key", "1")
    assert "X-Toolwave-Session" not in seen.headers
    assert (await agent.report()).sessions[0].standing.session == "s"


async def test_other_paths_pass_through_and_nothing_is_followed_or_kept(proxy, backend):
    headers = {"Location": "/elsewhere", "Set-Cookie": "a=1", "Content-Encoding": "gzip"}
    backend.script = lambda seen: web.Response(
        status=307, body=gzip.compress(b"x"), headers=headers
    )
    agent = await proxy(upstream=f"{backend.url}/api/v1/")
    for path in ("/v1/files", "/files"):
        async with agent.http.put(
            path, data=io.BytesIO(b"y" * 3_000_000), allow_redirects=False
        ) as reply:
            assert (reply.status, await reply.read()) == (307, b"x")
            assert reply.headers["Set-Cookie"] == "a=1"
    assert [(seen.path, len(seen.body)) for seen in backend.seen] == [
        ("/api/v1/files", 3_000_000)
    ] * 2
    assert "Cookie" not in backend.seen[1].headers
    assert not (await agent.report()).sessions


@pytest.mark.parametrize("waiting", [[0.5], [b": keep-alive\n\n", 0.1] * 5])
async def test_f23_the_first_token_has_no_time_limit(proxy, backend, waiting):
    backend.script = lambda seen: [*waiting, TOKEN + END]
    agent = await proxy(token_timeout_ms=200, heartbeat_ms=150)
    body = await agent.send(HELLO)
    assert body.endswith(TOKEN + END)
    assert b'"content":""' in body
    assert len(backend.seen) == 1
    assert (await agent.turns())[0].measurement.ttft_ms >= 500


async def test_f23_a_gap_between_tokens_does(proxy, backend):
    backend.script = lambda seen: [TOKEN, *[0.05, b": keep-alive\n\n"] * 600]
    agent = await proxy(token_timeout_ms=200)
    assert b"sent no token for 200 ms" in await agent.send(HELLO)
    await until(lambda: backend.seen[0].hung_up)


async def test_the_sdks_stream_helpers_take_heartbeats(proxy, backend):
    backend.hold = pause(0.2)
    agent = await proxy(heartbeat_ms=20)
    async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key="k") as llm:
        async with llm.chat.completions.stream(model="m", messages=[HELLO]) as stream:
            completion = await stream.get_final_completion()
        assert (completion.id, completion.choices[0].message.content) == ("real", "ok")
        async with llm.responses.stream(model="m", input="hello") as stream:
            assert (await stream.get_final_response()).output_text == "ok"
    async with (
        anthropic.AsyncAnthropic(base_url=agent.url, api_key="k") as llm,
        llm.messages.stream(model="m", max_tokens=9, messages=[HELLO]) as stream,
    ):
        assert await stream.get_final_text() == "ok"
    assert b"event: ping" in await agent.send(HELLO, path="/v1/messages")
    assert b"event: keepalive" in await agent.send(input="hello", path="/v1/responses")
    assert json.loads(await agent.send(HELLO, stream=False))["id"] == "real"


async def test_a_heartbeat_never_splits_an_event(proxy, backend):
    backend.script = lambda seen: [TOKEN[:9], 0.1, TOKEN[9:-1], 0.1, TOKEN[-1:]]
    assert TOKEN in await (await proxy(heartbeat_ms=10)).send(HELLO)


async def test_an_error_after_a_heartbeat_still_reaches_the_sdk(proxy, backend):
    backend.hold, backend.context_tokens = pause(0.2), 0
    agent = await proxy(heartbeat_ms=20)
    async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key="k") as llm:
        for stream in (
            await llm.chat.completions.create(model="m", messages=[HELLO], stream=True),
            await llm.responses.create(model="m", input="hello", stream=True),
        ):
            with pytest.raises(openai.APIError, match="exceeds the context"):
                await anext(event async for event in stream if not hasattr(event, "choices"))
    async with anthropic.AsyncAnthropic(base_url=agent.url, api_key="k") as llm:
        stream = await llm.messages.create(model="m", max_tokens=9, messages=[HELLO], stream=True)
        with pytest.raises(anthropic.APIError, match="exceeds the context"):
            await anext(stream)


async def give_up(agent, backend, **request):
    count = len(backend.seen)
    first = asyncio.create_task(agent.send(HELLO, **request))
    await until(lambda: len(backend.seen) > count)
    first.cancel()
    await asyncio.sleep(0.1)


@pytest.mark.parametrize("stream", [True, False])
async def test_f23_a_retry_joins_the_request_in_flight(proxy, backend, stream):
    release = asyncio.Event()
    backend.hold = lambda seen: release.wait()
    agent = await proxy(retry_grace_ms=60_000)
    await give_up(agent, backend, stream=stream)
    retry = asyncio.create_task(agent.send(HELLO, stream=stream))
    await asyncio.sleep(0.1)
    release.set()
    assert b'"ok"' in await retry
    assert len(backend.seen) == len(await agent.turns()) == 1


async def test_a_joined_retry_gets_the_start_of_the_stream_again(proxy, backend):
    opening = sse(chunk({"role": "assistant"}))
    backend.script = lambda seen: [opening, 0.5, TOKEN + END]
    agent = await proxy(retry_grace_ms=60_000)
    async with agent.post(HELLO) as reply:
        await reply.content.readany()
    await asyncio.sleep(0.1)
    assert await agent.send(HELLO) == opening + TOKEN + END
    assert len(backend.seen) == 1


async def test_nothing_else_is_joined(proxy, backend):
    backend.hold = pause(60)
    agent = await proxy(retry_grace_ms=60_000)
    await give_up(agent, backend, headers={"x-api-key": "ann"})
    live = [asyncio.create_task(agent.send(HELLO, headers={"x-api-key": "bob"})) for _ in range(2)]
    await until(lambda: len(backend.seen) == 3)
    for task in live:
        task.cancel()


async def test_a_hang_up_reaches_the_backend(proxy, backend):
    backend.script = lambda seen: [60]
    await give_up(await proxy(retry_grace_ms=50), backend)
    await until(lambda: backend.seen[0].hung_up)

    backend.script = lambda seen: [TOKEN, 60]
    agent = await proxy(retry_grace_ms=600_000)
    async with agent.post(HELLO) as reply:
        await reply.content.readany()
    await until(lambda: backend.seen[1].hung_up)


async def test_a_reply_that_is_cut_off_never_looks_whole(proxy, backend):
    agent = await proxy()
    backend.script = lambda seen: [TOKEN, 0.05, None]
    assert b"before its reply was complete" in await agent.send(HELLO)
    backend.script = lambda seen: [TOKEN[:9], 0.05, None]
    with pytest.raises(aiohttp.ClientPayloadError):
        await agent.send(HELLO)


async def test_an_upstream_that_is_down_or_not_http(proxy):
    async def babble(_, writer):
        writer.write(b"SSH-2.0-nonsense\r\n\r\n")
        await asyncio.sleep(0.1)
        writer.close()

    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        async with await asyncio.start_server(babble, "127.0.0.1") as server:
            for sock, words in [(unlistening, "start the backend"), (server.sockets[0], "HTTP")]:
                agent = await proxy(upstream=f"http://127.0.0.1:{sock.getsockname()[1]}")
                for request in (agent.post(HELLO), agent.http.get("/v1/models")):
                    async with request as reply:
                        assert reply.status == 502
                        assert words in (await reply.json())["error"]["message"]


async def test_a_refused_certificate_is_explained(proxy):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    async with await asyncio.start_server(lambda *_: None, "127.0.0.1", ssl=tls) as server:
        agent = await proxy(upstream=f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with agent.post(HELLO) as reply:
            assert reply.status == 502
            assert "local issuer certificate" in (await reply.json())["error"]["message"]


async def test_a_fault_in_measuring_never_breaks_a_request(proxy, backend, state_dir, caplog):
    backend.script = lambda seen: web.Response(text="<html>", content_type="text/html")
    agent = await proxy()
    assert await agent.send(HELLO) == b"<html>"
    assert "not in the API's format" in caplog.text
    for body in (b"{", b"\xff", b"[" * 10_000, b'{"messages": 1}'):
        async with agent.http.post(CHAT, data=body) as reply:
            assert (await reply.text(), backend.seen[-1].body) == ("<html>", body)

    backend.script = None
    (state_dir / "file").touch()
    assert b'"ok"' in await (await proxy(state_dir=state_dir / "file")).send(HELLO)
    assert "TOOLWAVE_STATE_DIR" in caplog.text


async def test_web_pages_and_oversized_requests_are_refused(proxy, backend):
    agent = await proxy()
    for headers in (
        {"Host": "other.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
    ):
        async with agent.post(HELLO, headers=headers) as reply:
            assert reply.status == 403
    async with agent.http.post(CHAT, data=io.BytesIO(bytes(2**26 + 1))) as reply:
        assert reply.status == 413
    assert not backend.seen
    async with agent.post(HELLO, headers={"Origin": "http://localhost:3000"}) as reply:
        assert reply.status == 200


async def test_off_loopback_it_wants_its_token(proxy, backend, monkeypatch):
    monkeypatch.setenv("TOOLWAVE_TOKEN", "right")
    # It still binds loopback, but takes that for another address.
    monkeypatch.setattr("toolwave.wire.address.Address.is_loopback", False)
    agent = await proxy(plaintext=True)
    for token, status in [("", 401), ("wrong", 401), ("right", 200)]:
        async with agent.post(HELLO, headers={"X-Toolwave-Token": token}) as reply:
            assert reply.status == status
    assert ["X-Toolwave-Token" in seen.headers for seen in backend.seen] == [False]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--upstream http://"),
        (["--upstream", "127.0.0.1:1"], "no backend's URL"),
        (["--upstream", "http://a:secret@127.0.0.1:1"], "no user, password"),
        (["--upstream", "http://127.0.0.1:1", "--max-ttft-ms", "-5"], "max_ttft_ms cannot be"),
        (["--route", "absent"], "no [routes.absent]"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    said = refusal(toolwave("proxy", *flags))
    assert words in said
    assert "secret" not in said
