"""Every request here goes to a loopback server that the test starts."""

import asyncio
import gzip
import tracemalloc
from collections.abc import AsyncIterator
from pathlib import Path

import pytest
import uvloop

from tests.files.calls import call, png, text
from toolwave.dispatcher.builtin.web import WebFetch
from toolwave.dispatcher.tool import Effect, Image, InvalidCall, ToolFailure

LOCAL = WebFetch(["127.0.0.1"])


class Site:
    """Answers with raw bytes, so that it can also answer wrongly."""

    def __init__(self) -> None:
        self.port = 0
        self.connections = 0
        self.requests: list[str] = []
        self.replies: dict[str, bytes] = {}
        self.stalled = asyncio.Event()
        self.hung_up = asyncio.Event()

    def serve(
        self, body: bytes, *headers: str, path: str = "/", status: str = "200 OK", extra: int = 0
    ) -> str:
        lines = [f"HTTP/1.1 {status}", f"Content-Length: {len(body) + extra}", "Connection: close"]
        self.replies[path] = "\r\n".join([*lines, *headers, "", ""]).encode() + body
        return f"http://127.0.0.1:{self.port}{path}"

    def redirect(self, path: str, target: str) -> str:
        return self.serve(b"", f"Location: {target}", path=path, status="302 Found")

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        request = await reader.read(2**16)
        if not request.startswith(b"GET"):
            writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        elif reply := self.replies.get(request.decode().split()[1]):
            self.requests.append(request.decode())
            writer.write(reply)
        else:
            self.stalled.set()
            await reader.read()
            self.hung_up.set()
        writer.close()


@pytest.fixture
async def site() -> AsyncIterator[Site]:
    site = Site()
    async with await asyncio.start_server(site.answer, "127.0.0.1", 0) as server:
        site.port = server.sockets[0].getsockname()[1]
        yield site


def test_only_web_urls_are_valid() -> None:
    assert LOCAL.prepare({"url": "HTTPS://a.test/x"}).effect == Effect(reads=("web",))
    for url in "", "a.test", "file:///a", "ftp://a.test", "http://", "http://[", "http://a:99999":
        with pytest.raises(InvalidCall, match="http or https"):
            LOCAL.prepare({"url": url})


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        "localhost",
        "127.1",
        "2130706433",
        "0x7f000001",
        "0177.0.0.1",
        "[::ffff:7f00:1]",
    ],
)
async def test_loopback_is_never_dialled_however_it_is_spelled(site: Site, host: str) -> None:
    site.serve(b"private")
    with pytest.raises(ToolFailure, match=r"not a public address.*--web-allow|not valid"):
        await call(WebFetch(), url=f"http://{host}:{site.port}/")
    assert not site.connections


@pytest.mark.parametrize("allowed", ["localhost", "127.0.0.1", "127.0.0.0/8"])
async def test_settings_allow_more(site: Site, allowed: str) -> None:
    site.serve(b"private")
    assert await text(WebFetch([allowed]), url=f"http://localhost:{site.port}/") == "private"


async def test_each_redirect_is_checked(site: Site) -> None:
    site.redirect("/go", site.serve(b"private"))
    with pytest.raises(ToolFailure, match=r"redirect to.*not a public address"):
        await call(WebFetch(["localhost"]), url=f"http://localhost:{site.port}/go")
    assert site.connections == 1


async def test_redirects(site: Site) -> None:
    final = site.serve(b"<p>here", "Content-Type: text/html", path="/a/end")
    assert (
        await text(LOCAL, url=site.redirect("/a/go", "end")) == f"[Redirected to {final}]\n\nhere"
    )
    for target, cause in ("/go", "10 redirects"), ("file:///a", "not http"), ("//[", "not valid"):
        with pytest.raises(ToolFailure, match=cause):
            await call(LOCAL, url=site.redirect("/go", target))


async def test_the_environment_adds_no_proxy_or_credentials(
    site: Site, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    url = site.serve(b"direct")
    (tmp_path / "netrc").write_text("default login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", url)
    monkeypatch.setenv("no_proxy", "")
    assert await asyncio.wait_for(text(LOCAL, url=url), 20) == "direct"
    assert "Authorization" not in site.requests[0]


async def test_html_becomes_markdown(site: Site) -> None:
    page = b"""<!doctype html><title>Guide</title><style>p{color:red}</style><script>run()</script>
        <form><h1>Start</h1><p>Fish &amp; <a href="/chips">chips</a><pre>if x:\n  y</pre>
        <img alt="logo" src="data:image/png;base64,QUJD"></form>"""
    for headers in ["Content-Type: text/html"], []:
        shown = await text(LOCAL, url=site.serve(page, *headers))
        for wanted in "Guide", "# Start", "Fish & [chips](/chips)", "if x:\n  y", "logo":
            assert wanted in shown
        for unwanted in "color", "run()", "QUJD", "<":
            assert unwanted not in shown


@pytest.mark.parametrize(
    ("content_type", "body", "shown"),
    [
        ("application/json", '{"a": "<b>é</b>"}\n'.encode(), '{"a": "<b>é</b>"}\n'),
        ("text/plain; charset=ISO-8859-1", b"caf\xe9 \x80", "café €"),
        ("text/plain; charset=shift_jis", "日本".encode("shift_jis"), "日本"),
        ("text/plain; charset=nonsense", "é".encode(), "é"),
        ("text/plain", "é".encode("utf-16"), "é"),
        ("application/octet-stream", b"#!/bin/sh\n", "#!/bin/sh\n"),
        ("text/html", b'<body><meta charset="windows-1252">caf\xe9', "café"),
        ("text/html", b"<script>go()</script>", "[The page has no text; it may need JavaScript.]"),
    ],
)
async def test_text_is_decoded(site: Site, content_type: str, body: bytes, shown: str) -> None:
    assert await text(LOCAL, url=site.serve(body, f"Content-Type: {content_type}")) == shown


async def test_images_and_other_binary_data(site: Site) -> None:
    outcome = await call(LOCAL, url=site.serve(png(2, 2), "Content-Type: image/jpeg"))
    assert outcome.images == [Image("image/png", png(2, 2))]
    assert "binary data of 100 bytes" in await text(LOCAL, url=site.serve(bytes(100)))


async def test_an_http_error_shows_its_status_and_start(site: Site) -> None:
    outcome = await call(LOCAL, url=site.serve(b"No such page. " * 9000, status="404 Not Found"))
    assert not outcome.ok
    assert str(outcome.output).startswith("HTTP 404 Not Found")
    assert "No such page." in str(outcome.output)
    assert len(outcome.output) < 2200


async def test_the_body_is_bounded_after_decompression(site: Site) -> None:
    await call(LOCAL, url=site.serve(b"imports the client"))
    url = site.serve(gzip.compress(b"x" * 100_000_000, 1), "Content-Encoding: gzip")
    tracemalloc.start()
    try:
        shown = await text(LOCAL, url=url)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()
    assert shown.lstrip("x") == "\n[Only the first 5 MiB were fetched.]"


async def test_broken_responses_fail(site: Site) -> None:
    for url in site.serve(b"cut", extra=9), site.serve(b"no", "Content-Encoding: gzip", path="/z"):
        with pytest.raises(ToolFailure, match="response was broken"):
            await call(LOCAL, url=url)
    with pytest.raises(ToolFailure, match="TLS failed"):
        await call(LOCAL, url=f"https://127.0.0.1:{site.port}/")


async def test_a_cancel_hangs_up(site: Site) -> None:
    task = asyncio.create_task(call(LOCAL, url=f"http://127.0.0.1:{site.port}/stall"))
    await site.stalled.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.wait_for(site.hung_up.wait(), 20)


async def test_under_uvloop(site: Site) -> None:
    url = site.serve(b"private")
    assert await asyncio.to_thread(uvloop.run, text(LOCAL, url=url)) == "private"
    with pytest.raises(ToolFailure, match="not a public address"):
        await asyncio.to_thread(uvloop.run, text(WebFetch(), url=url))
