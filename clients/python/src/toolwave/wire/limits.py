"""How large a gRPC message may be, and how long a peer may be silent."""

from toolwave.wire.errors import Reason, ToolwaveError

REVISION = 1
"""`ListToolsResponse.revision`."""

MAX_REQUEST_BYTES = 64 * 2**20

MAX_RESPONSE_BYTES = 256 * 2**20
"""An answer repeats its request and adds results, and must never be refused after the calls ran."""

MAX_PAYLOAD_BYTES = MAX_REQUEST_BYTES - 2**16
"""The most that one item may hold, leaving room for the message around it."""

UTF8_WIDEST = 4
"""The most bytes for one character."""

KEEPALIVE = (
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
)
"""Channel options for both ends, which then give up on a dead peer within 30 s."""


def check_size(what: str, size_bytes: int, advice: str) -> None:
    if size_bytes > MAX_PAYLOAD_BYTES:
        raise ToolwaveError(
            Reason.TOO_LARGE, f"{what} is larger than the limit of 64 MiB for a message; {advice}"
        )
