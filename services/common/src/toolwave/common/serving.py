"""Runs services on a gRPC server, with health, reflection, TLS, tokens and a clean shutdown."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from toolwave.common.auth import Auth
from toolwave.common.auth import Context as Context
from toolwave.common.listening import cannot_listen, listen_address, tls_context
from toolwave.common.settings import Settings
from toolwave.wire.address import Address
from toolwave.wire.errors import ToolwaveError
from toolwave.wire.limits import KEEPALIVE, MAX_REQUEST_BYTES
from toolwave.wire.status import to_status
from toolwave.wire.tls import read_pem

log = logging.getLogger("toolwave")

_LAST_WRITES_S = 5.0
_OWN_PORT = ("grpc.so_reuseport", 0)
"""Or a second server would silently share it."""


@contextlib.asynccontextmanager
async def as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except ToolwaveError as error:
        await context.abort(*to_status(error))


class Servicer(Protocol):
    full_name: str

    def add_to(self, server: grpc.aio.Server) -> None: ...

    async def drain(self) -> None:
        """Refuse new work, finish what is under way, and end the open streams."""


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, auth: Auth, servicers: Sequence[Servicer]
) -> AsyncIterator[Address]:
    """Serve for the length of the block, which gets the address that was bound."""
    address = listen_address(settings)
    server = grpc.aio.server(
        interceptors=[auth],
        options=[
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
            # Open RPCs finish on the old connection, so this moves only the callers of unary ones.
            ("grpc.max_connection_age_ms", min(settings.max_stream_age_ms, 2**31 - 2)),
            _OWN_PORT,
            *KEEPALIVE,
        ],
    )
    names = [servicer.full_name for servicer in servicers]
    for servicer in servicers:
        servicer.add_to(server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    servers, port = [server], _bind(server, address, _credentials(settings))
    if settings.health_listen:
        servers.append(grpc.aio.server(options=[_OWN_PORT]))
        _bind(servers[1], Address.parse(settings.health_listen), None)
    status = health.aio.HealthServicer()
    for name in names:
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    for each in servers:
        health_pb2_grpc.add_HealthServicer_to_server(status, each)
        await each.start()
    try:
        yield address._replace(port=port)
    finally:
        await status.enter_graceful_shutdown()
        for servicer in servicers:
            await servicer.drain()
        for each in servers:
            await each.stop(_LAST_WRITES_S)


def _bind(server: grpc.aio.Server, address: Address, tls: grpc.ServerCredentials | None) -> int:
    try:
        if tls is None:
            return server.add_insecure_port(str(address))
        return server.add_secure_port(str(address), tls)
    except RuntimeError:
        raise cannot_listen(address) from None


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """The files are read for each new connection, so that a renewed certificate takes effect."""
    if tls_context(settings) is None:
        return None
    paths = (settings.tls_key, settings.tls_cert, settings.tls_client_ca)
    known: list[bytes] = []

    def changed() -> grpc.ServerCertificateConfiguration | None:
        try:
            if (files := [read_pem(path) if path else b"" for path in paths]) == known:
                return None
            known[:] = key, cert, client_ca = files
            tls_context(settings)
        except ToolwaveError as error:
            log.warning("the earlier certificate still holds: %s", error)
            return None
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca or None)

    first = changed()
    assert first
    return grpc.dynamic_ssl_server_credentials(first, changed, settings.tls_client_ca is not None)  # type: ignore[arg-type]
