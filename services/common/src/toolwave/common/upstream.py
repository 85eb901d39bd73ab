"""The HTTP client for one backend. It adds nothing to a request, and sends it nowhere else."""

import asyncio
import urllib.request
from collections.abc import Mapping

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from toolwave.common.jsontext import brief
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.address import Address
from toolwave.wire.errors import Reason, ToolwaveError

_HOP_BY_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-authenticate", "proxy-authorization", "proxy-connection", "host", "expect"),
}
_CONNECT_TIMEOUT_S = 30
_MAX_REPLY_BYTES = 2**24
_START_BYTES = 2**16


def upstream_url(text: str) -> URL:
    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.port:
            if url.user or url.password or url.query_string:
                problem = "a backend's URL takes no user, password or query; send keys as headers"
                raise ToolwaveError(Reason.INVALID_SETTING, problem)
            return url
    except ValueError:
        pass
    problem = f"{brief(text)} is no backend's URL; write one like http://127.0.0.1:8080"
    raise ToolwaveError(Reason.INVALID_SETTING, problem)


class Upstream:
    def __init__(self, url: URL, flag: str = "--upstream") -> None:
        self.url, self._flag = url, flag
        self._origin, self._base = str(url.origin()), url.raw_path.rstrip("/")
        host = url.host or ""
        direct = Address(host, 0).is_loopback or urllib.request.proxy_bypass(host)
        self._session = aiohttp.ClientSession(
            # Local servers close an idle connection after 5 s, and a request must not race that.
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=30 if url.scheme == "https" else 2
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
            proxy=None if direct else urllib.request.getproxies().get(url.scheme),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: object
    ) -> aiohttp.ClientResponse:
        """`target` is an encoded path and query. Where it and the URL both have `/v1`, one goes."""
        stem, _, last = self._base.rpartition("/")
        base = stem if last and target.startswith(f"/{last}/") else self._base
        url = URL(self._origin + base + target, encoded=True)
        return await self._session.request(
            method, url, headers=headers, data=body, allow_redirects=False
        )

    async def fetch(
        self, target: str, headers: Mapping[str, str], body: bytes, timeout_s: float, whole: bool
    ) -> pb.RawReply:
        """Post a request of our own. Unless `whole`, hang up soon after its prefill has ended."""
        found, size = pb.RawReply(), 0
        own = {name: value for name, value in headers.items() if name.lower() != "idempotency-key"}
        try:
            async with (
                asyncio.timeout(timeout_s),
                await self.send("POST", target, own, body) as reply,
            ):
                found.status, found.content_type = reply.status, reply.content_type
                async for chunk in reply.content.iter_any():
                    found.chunks.add(data=chunk)
                    if (size := size + len(chunk)) > (_MAX_REPLY_BYTES if whole else _START_BYTES):
                        break
        except aiohttp.ClientError, TimeoutError:
            found.status = 0
        return found

    def explain(self, error: BaseException) -> str:
        """Never quotes the error, which may hold a request's headers or a reply's bytes."""
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            # These are OpenSSL's words about the certificate, before any request.
            why = getattr(error.certificate_error, "verify_message", "it is not valid")
            return (
                f"the certificate of {self.url} was refused: {why}; correct it, "
                "or name its authority's file in SSL_CERT_FILE"
            )
        if isinstance(error, aiohttp.ClientSSLError):
            return f"TLS to {self.url} failed; check its certificate, or use http://"
        if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
            return f"cannot connect to {self.url}; start the backend, or correct {self._flag}"
        if isinstance(error, aiohttp.ClientResponseError):
            return f"{self.url} does not answer in HTTP; correct {self._flag}"
        return f"{self.url} closed the connection before its reply was complete; see its log"

    async def close(self) -> None:
        await self._session.close()


def forwarded(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers that are for the far end."""
    dropped = _HOP_BY_HOP.union(map(str.strip, headers.get("Connection", "").lower().split(",")))
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if (lowered := name.lower()) not in dropped and not lowered.startswith("x-toolwave-")
    )
