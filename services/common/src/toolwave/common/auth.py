"""The check of the bearer token or the client certificate, on every RPC but health."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc

from toolwave.common.principals import Tokens
from toolwave.common.settings import Settings
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.status import to_status

Context = grpc.aio.ServicerContext[Any, Any]


def _unauthenticated() -> ToolwaveError:
    return ToolwaveError(
        Reason.UNAUTHENTICATED,
        "the token is missing or wrong; send `authorization: Bearer TOKEN` with the server's "
        "TOOLWAVE_TOKEN or, if it has none, with the file `token` of its state folder",
    )


async def _refuse(_: object, context: Context) -> NoReturn:
    await context.abort(*to_status(_unauthenticated()))


class Auth(grpc.aio.ServerInterceptor):
    def __init__(self, settings: Settings) -> None:
        self._tokens = Tokens(settings)
        self._certified = settings.tls_client_ca is not None
        """TLS has then turned away every client without a certificate."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        details = handler_call_details
        token = _token(details.invocation_metadata)
        good = self._certified if token is None else self._tokens.principal(token)
        if good or details.method.startswith("/grpc.health.v1.Health/"):
            return await continuation(details)
        # A streaming handler suits every kind of RPC, and answers before reading a request.
        return grpc.stream_stream_rpc_method_handler(_refuse)

    def principal(self, context: Context) -> str:
        """The token's, or else the certificate's name. Raises ToolwaveError after a revocation."""
        token, name = _token(context.invocation_metadata() or ()), None
        if token is not None:
            name = self._tokens.principal(token)
        elif self._certified:
            facts = context.auth_context()
            names = [*facts.get("x509_common_name", ()), *(context.peer_identities() or ())]
            name = names[0].decode(errors="replace") if names else None
        if not name:
            raise _unauthenticated()
        return name


def _token(metadata: Iterable[Any]) -> str | None:
    for key, value in metadata:
        if key == "authorization":
            scheme, _, token = str(value).partition(" ")
            return token if scheme.lower() == "bearer" else ""
    return None
