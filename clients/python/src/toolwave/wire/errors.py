"""The one error that toolwave raises, and its stable reasons."""

from enum import StrEnum

LOST_TEXT = "Error: The dispatcher was lost; this call may have had effects, so check first."
"""What a model is told of a call whose outcome nobody knows."""


class Reason(StrEnum):
    """Why a request was refused. Programs branch on this, never on the message."""

    INVALID_JSON = "INVALID_JSON"
    UNKNOWN_FORMAT = "UNKNOWN_FORMAT"
    EMPTY_BATCH = "EMPTY_BATCH"
    TOO_LARGE = "TOO_LARGE"
    TOO_DEEP = "TOO_DEEP"
    INVALID_REQUEST = "INVALID_REQUEST"
    INVALID_TOOL = "INVALID_TOOL"
    INVALID_SETTING = "INVALID_SETTING"
    OUTPUT_NOT_FOUND = "OUTPUT_NOT_FOUND"
    SESSION_NOT_FOUND = "SESSION_NOT_FOUND"
    REQUEST_ID_REUSED = "REQUEST_ID_REUSED"
    RESULT_EXPIRED = "RESULT_EXPIRED"
    OVERLOADED = "OVERLOADED"
    SERVER_TOO_OLD = "SERVER_TOO_OLD"
    STORE_UNAVAILABLE = "STORE_UNAVAILABLE"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"


class ToolwaveError(Exception):
    """A request was refused. The message gives the cause and the next step.

    A tool that fails is no such error: it has a result, like every other call.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
