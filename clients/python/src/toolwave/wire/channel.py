"""A gRPC channel to a toolwave server, with its token and errors that say what to do."""

import contextlib
import os
from collections.abc import Iterator

import grpc

from toolwave.wire.address import Address, default_state_dir, token_file
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import KEEPALIVE, MAX_RESPONSE_BYTES
from toolwave.wire.status import from_status
from toolwave.wire.tls import Tls, chosen_tls, read_pem

_SPREAD = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'
"""Where a name has several addresses, each channel picks one at random."""


def find_token(local: bool) -> str:
    """The token that `toolwave serve` wrote is for this machine, and goes nowhere else."""
    token = os.environ.get("TOOLWAVE_TOKEN", "")
    if not token and local:
        with contextlib.suppress(OSError):
            token = token_file(default_state_dir()).read_text(errors="replace")
    return token


class Channel:
    def __init__(
        self, address: str, token: str | None, service: str, tls: Tls | bool | None = None
    ) -> None:
        """`service` is what errors call the far end."""
        self.address = Address.parse(address)
        self._service = service
        self._token = token and _checked(token)
        self._tls = chosen_tls(self.address, tls)
        target = f"dns:///{self.address}"
        options = [
            ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
            ("grpc.enable_http_proxy", int(not self.address.is_loopback)),
            # A shared pool would make a new channel sit out an old one's reconnection delay.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.enable_retries", 0),
            ("grpc.service_config", _SPREAD),
            *KEEPALIVE,
        ]
        if self._tls is None:
            self.grpc = grpc.aio.insecure_channel(target, options)
            return
        ca, cert, key = (read_pem(path) if path else None for path in self._tls)
        if (cert is None) != (key is None):
            problem = "a client certificate and its key go together; give both, or neither"
            raise ToolwaveError(Reason.INVALID_SETTING, problem)
        credentials = grpc.ssl_channel_credentials(ca, key, cert)
        self.grpc = grpc.aio.secure_channel(target, credentials, options)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        # A server that starts after its client writes the token file only then.
        local = self.address.is_loopback and not (self._tls and self._tls.cert)
        self._token = self._token or _checked(find_token(local))
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as status:
            error = from_status(status)
            if error.reason == Reason.UNAVAILABLE:
                problem = (
                    f"no {self._service} answers at {self.address}; check the address, or start "
                    f"one with `toolwave serve` ({error})"
                )
                if self._tls:
                    problem += ". If it has no TLS, set TOOLWAVE_PLAINTEXT=1"
                error = ToolwaveError(error.reason, problem)
            elif error.reason == Reason.SERVER_TOO_OLD:
                problem = f"{self.address} offers no {self._service}, or an old one; upgrade it"
                error = ToolwaveError(error.reason, problem)
            elif error.reason == Reason.UNAUTHENTICATED:
                problem = (
                    f"the {self._service} at {self.address} refused the token; set TOOLWAVE_TOKEN "
                    "to the server's, which by default is in the file `token` of its state folder"
                )
                error = ToolwaveError(error.reason, problem)
            raise error from None


def _checked(token: str) -> str:
    if not (token.isascii() and token.strip().isprintable()):
        problem = "the token has characters that no token has; copy it again"
        raise ToolwaveError(Reason.UNAUTHENTICATED, problem)
    return token.strip()
