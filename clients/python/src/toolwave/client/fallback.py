"""Answers a batch that no server will, as `Fallback` in dispatcher.proto describes."""

from typing import Any

import msgspec

from toolwave.client.open_batch import OpenBatch
from toolwave.client.replies import Reply
from toolwave.client.results import status_name
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import LOST_TEXT


def last_resort(batch: OpenBatch, fallback: pb.Fallback) -> pb.RunBatchResponse:
    known = {
        index: (report.status, report.started, report.text)
        for index, report in batch.reports.items()
    }
    for (index, step), reply in batch.known.items():
        if step is None and isinstance(reply, Reply) and not reply.stopped:
            known[index] = pb.STATUS_FAILED if reply.is_error else pb.STATUS_OK, True, reply.text
        elif step is None:
            known.setdefault(index, (pb.STATUS_UNKNOWN, True, LOST_TEXT))
    response = fallback.response
    answer = msgspec.json.decode(response.answer_json)
    for index, (status, started, whole) in known.items():
        text = _clipped(whole, fallback.max_chars) if whole.strip() else "(no output)"
        _patch(answer, index - fallback.calls, status, text, len(whole))
        if response.results:
            result = response.results[index]
            if status == pb.STATUS_UNKNOWN:
                result.error_name, result.error_code = "HostLostError", "HOST_LOST"
            elif status != result.status:
                result.error_name = result.error_code = ""
            result.status, result.started, result.text = status, started, text
            result.chars = len(whole)
    response.ok = [status for status, *_ in known.values()] == [pb.STATUS_OK] * fallback.calls
    if isinstance(answer, dict):
        answer["ok"] = response.ok
    response.answer_json = msgspec.json.encode(answer).decode()
    return response


def _patch(answer: Any, from_end: int, status: pb.Status.ValueType, text: str, chars: int) -> None:
    ok = status == pb.STATUS_OK
    if isinstance(answer, dict):
        step = {"ok": ok, "skipped": status == pb.STATUS_SKIPPED, "status": status_name(status)}
        answer["steps"][from_end] |= step | {"chars": chars, "summary": text}
    elif answer[-1].get("role") == "user":
        answer[-1]["content"][from_end] |= {"content": text, "is_error": not ok}
    else:
        answer[from_end]["output" if "output" in answer[from_end] else "content"] = text


def _clipped(text: str, limit: int) -> str:
    marker = "\n[the middle was lost with the dispatcher]\n"
    half = (limit - len(marker)) // 2
    return text if len(text) <= limit else text[:half] + marker + text[-half:]
