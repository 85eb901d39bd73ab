"""What every server has: an address, perhaps TLS, and a way to be stopped."""

import asyncio
import signal
import ssl
from collections.abc import Callable

from toolwave.common.settings import Settings
from toolwave.wire.address import Address
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tls import read_pem


def listen_address(settings: Settings) -> Address:
    address = Address.parse(settings.listen)
    if not (address.is_loopback or settings.plaintext or settings.tls_cert):
        raise ToolwaveError(
            Reason.INVALID_SETTING,
            f"{address} is not loopback, so the token would cross the network unencrypted; "
            "give --tls-cert and --tls-key, or --plaintext if something in front provides TLS",
        )
    return address


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """It also checks the files for gRPC, which would not say what is wrong with them."""
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise ToolwaveError(Reason.INVALID_SETTING, "TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for path in filter(None, (cert, key, client_ca)):
        read_pem(path)
    try:
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        problem = (
            f"the TLS files cannot be used ({error.reason or 'they are damaged'}); "
            f"check that {key} is the key of {cert}, with no password"
        )
        raise ToolwaveError(Reason.INVALID_SETTING, problem) from None
    return context


def cannot_listen(address: Address) -> ToolwaveError:
    problem = f"cannot listen on {address}; is it in use? Choose another with --listen"
    return ToolwaveError(Reason.INVALID_SETTING, problem)


def on_signals(again: Callable[[], object]) -> asyncio.Event:
    """The first SIGTERM or SIGINT sets the event. Later ones call `again`."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: again() if stopping.is_set() else stopping.set()
        )
    return stopping
