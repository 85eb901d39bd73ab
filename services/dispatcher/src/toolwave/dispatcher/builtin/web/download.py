"""Gets a URL over connections that the address policy permits. Slow to import."""

import socket
import ssl

import aiohttp
from yarl import URL

from toolwave.dispatcher.builtin.web.addresses import AddressPolicy
from toolwave.dispatcher.builtin.web.page import BODY_BYTES, Page
from toolwave.dispatcher.tool import ToolFailure

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_TIMEOUT = aiohttp.ClientTimeout(connect=20, sock_read=60)
_HEADERS = {
    "User-Agent": "toolwave",
    "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8",
}


class _Gate:
    """Makes one fetch's sockets. It sees the very address to be dialled, so DNS can't fool it."""

    def __init__(self, policy: AddressPolicy) -> None:
        self._policy = policy
        self.expect("")

    def expect(self, host: str) -> None:
        self._host = host
        self._verdicts: dict[str, bool] = {}

    @property
    def refused(self) -> list[str]:
        """The host's addresses, if none was permitted."""
        return [] if any(self._verdicts.values()) else list(self._verdicts)

    def __call__(self, info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, (address, *_) = info
        self._verdicts[address] = self._policy.permits(self._host, address)
        if not self._verdicts[address]:
            # An OSError makes aiohttp go on to the host's next address.
            raise PermissionError(f"{address} is not public")
        return socket.socket(family, kind, protocol)


async def download(address: str, policy: AddressPolicy) -> Page:
    gate = _Gate(policy)
    connector = aiohttp.TCPConnector(socket_factory=gate)
    async with aiohttp.ClientSession(
        connector=connector, headers=_HEADERS, timeout=_TIMEOUT, trust_env=False
    ) as session:
        url = URL()
        for redirects in range(_MAX_REDIRECTS + 1):
            subject = f"the redirect to {address}" if redirects else address
            try:
                url = url.join(URL(address))
                if url.scheme not in ("http", "https"):
                    raise ToolFailure(f"{subject} is not http or https; use another URL")
                gate.expect(url.raw_host or "")
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _page(response, redirected=redirects > 0)
                    address = response.headers["Location"]
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise ToolFailure(f"cannot fetch {subject}: {_explain(error, gate)}") from error
    raise ToolFailure(f"gave up after {_MAX_REDIRECTS} redirects, at {url}; use another URL")


async def _page(response: aiohttp.ClientResponse, *, redirected: bool) -> Page:
    body = bytearray()
    while len(body) <= BODY_BYTES and (chunk := await response.content.read(2**16)):
        body += chunk
    return Page(
        url=str(response.url),
        redirected=redirected,
        status=response.status,
        reason=response.reason or "",
        media_type=response.content_type if "Content-Type" in response.headers else None,
        charset=response.charset,
        body=bytes(body[:BODY_BYTES]),
        cut=len(body) > BODY_BYTES,
    )


def _explain(error: Exception, gate: _Gate) -> str:
    if gate.refused:
        return (
            f"{', '.join(gate.refused)} is not a public address; use a public URL, or ask the "
            "user to allow this host with --web-allow"
        )
    match error:
        case ssl.SSLError() | aiohttp.ClientSSLError():
            return f"TLS failed ({error}); check the URL, or use another source"
        case aiohttp.ClientConnectorDNSError():
            return "the host's name was not found; check its spelling"
        case aiohttp.ClientConnectorError():
            return f"no connection ({error.strerror}); check the host and port, or try later"
        case TimeoutError():
            return "the server took too long; try later"
        case ValueError():
            return f"the URL is not valid ({error}); correct it"
        case _:
            return f"the response was broken ({error}); try again, or use another source"
