"""What the dispatcher reports, as plain Python values. `dispatcher.proto` describes each field."""

from dataclasses import dataclass
from typing import Any, Literal, cast

import msgspec

from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.image import Image

Status = Literal["ok", "failed", "invalid", "skipped", "timed_out", "cancelled", "unknown"]


def status_name(value: pb.Status.ValueType) -> Status:
    return cast(Status, pb.Status.Name(value).removeprefix("STATUS_").lower())


@dataclass(frozen=True, slots=True)
class CallResult:
    id: str
    tool: str
    status: Status
    started: bool
    text: str
    chars: int
    output_handle: str | None
    structured_json: str | None
    images: list[Image]
    exit_code: int | None
    error_name: str | None
    error_code: str | None
    caused_by: int | None
    start_ms: int
    duration_ms: int

    @classmethod
    def of(cls, result: pb.CallResult) -> CallResult:
        return cls(
            result.id,
            result.tool,
            status_name(result.status),
            result.started,
            result.text,
            result.chars,
            result.output_handle or None,
            result.structured_json or None,
            [Image(image.media_type, image.data) for image in result.images],
            result.exit_code if result.HasField("exit_code") else None,
            result.error_name or None,
            result.error_code or None,
            result.caused_by if result.HasField("caused_by") else None,
            result.start_ms,
            result.duration_ms,
        )


@dataclass(frozen=True, slots=True)
class BatchResult:
    ok: bool
    answer: Any
    """The messages to append for a turn, or the `run_tools` result."""
    calls: list[CallResult]
    total_ms: int

    @classmethod
    def of(cls, response: pb.RunBatchResponse) -> BatchResult:
        calls = [CallResult.of(result) for result in response.results]
        return cls(response.ok, msgspec.json.decode(response.answer_json), calls, response.total_ms)


@dataclass(frozen=True, slots=True)
class Progress:
    index: int
    tool: str
    title: str
    status: Status | Literal["queued", "running"]
    at_ms: int
    text: str

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    @classmethod
    def of(cls, report: pb.Progress) -> Progress:
        open_status: Literal["queued", "running"] = "running" if report.started else "queued"
        status = status_name(report.status) if report.status else open_status
        return cls(report.index, report.tool, report.title, status, report.at_ms, report.text)


@dataclass(frozen=True, slots=True)
class PlannedCall:
    id: str
    tool: str
    title: str
    wave: int | None
    reason: str
    waits_for: int | None
    reads: list[str]
    writes: list[str]

    @classmethod
    def of(cls, call: pb.PlannedCall) -> PlannedCall:
        return cls(
            call.id,
            call.tool,
            call.title,
            call.wave if call.HasField("wave") else None,
            call.reason,
            call.waits_for if call.HasField("waits_for") else None,
            list(call.reads),
            list(call.writes),
        )
