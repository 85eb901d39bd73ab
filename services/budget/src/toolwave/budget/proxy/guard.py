"""Who may use the proxy. A web page can reach loopback, so it is no proof of anything."""

from urllib.parse import urlsplit

from aiohttp import web

from toolwave.common.principals import DEFAULT_PRINCIPAL, Tokens
from toolwave.wire.address import Address


def admitted(request: web.BaseRequest, tokens: Tokens | None) -> str | web.Response:
    """The caller's principal, or the refusal. `tokens` is None if loopback is proof enough."""
    headers = request.headers
    host, origin = headers.get("Host", ""), headers.get("Origin")
    if tokens is None and not _is_loopback(f"//{host}"):
        return error_response(403, "the Host header is not loopback; use http://127.0.0.1:PORT")
    if origin is not None and not (_is_loopback(origin) or origin.partition("://")[2] == host):
        return error_response(403, "a web page from another origin may not use this proxy")
    principal = (
        tokens.principal(headers.get("X-Toolwave-Token", "")) if tokens else DEFAULT_PRINCIPAL
    )
    return principal or error_response(401, "send the proxy's token in the header X-Toolwave-Token")


def error_object(problem: str) -> dict[str, str]:
    return {"type": "api_error", "message": f"toolwave proxy: {problem}"}


def error_response(status: int, problem: str) -> web.Response:
    """In a shape that OpenAI's and Anthropic's clients both read."""
    return web.json_response({"type": "error", "error": error_object(problem)}, status=status)


def _is_loopback(url: str) -> bool:
    try:
        return Address(urlsplit(url).hostname or "", 0).is_loopback
    except ValueError:
        return False
