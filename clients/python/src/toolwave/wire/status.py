"""Carries a ToolwaveError as a gRPC status, and back."""

import grpc
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from toolwave.wire.errors import Reason, ToolwaveError

_DETAILS_KEY = "grpc-status-details-bin"
_CODES: dict[str, grpc.StatusCode] = {
    Reason.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.OUTPUT_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.SESSION_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.RESULT_EXPIRED: grpc.StatusCode.NOT_FOUND,
    Reason.REQUEST_ID_REUSED: grpc.StatusCode.ALREADY_EXISTS,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.STORE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}
_MAX_MESSAGE_CHARS = 1000
"""A status travels in headers, which gRPC limits to 8 KiB."""


def to_status(error: ToolwaveError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """The arguments for a servicer context's `abort`."""
    code = _CODES.get(error.reason, grpc.StatusCode.INVALID_ARGUMENT)
    message = error.message[:_MAX_MESSAGE_CHARS]
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="toolwave"))
    return code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_status(error: grpc.aio.AioRpcError) -> ToolwaveError:
    """A status with no reason of ours comes from gRPC itself."""
    info = error_details_pb2.ErrorInfo()
    for key, value in error.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    reason = info.reason or {
        grpc.StatusCode.RESOURCE_EXHAUSTED: Reason.TOO_LARGE,
        grpc.StatusCode.UNIMPLEMENTED: Reason.SERVER_TOO_OLD,
    }.get(error.code(), Reason.UNAVAILABLE)
    return ToolwaveError(reason, error.details() or "")
