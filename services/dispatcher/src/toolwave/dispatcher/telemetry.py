"""The telemetry file: one JSON line a batch, with no arguments and no outputs."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from toolwave.common import jsontext
from toolwave.dispatcher.answers import STATUS_NAMES
from toolwave.dispatcher.batch import Batch
from toolwave.wire.errors import Reason, ToolwaveError

log = logging.getLogger("toolwave")


class Telemetry:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append("")
        except OSError as error:
            problem = f"cannot write telemetry_path {path}: {error.strerror}; choose another file"
            raise ToolwaveError(Reason.INVALID_SETTING, problem) from None

    def record(self, batch: Batch) -> None:
        line = {
            "time": datetime.now(UTC),
            "session": batch.origin.session,
            "kind": batch.kind,
            "via": batch.via,
            "order": batch.options.order,
            "onFailure": batch.options.on_failure,
            "ok": batch.ok,
            "totalMs": batch.since_start_ms(batch.end_s),
            "calls": [
                {
                    "tool": call.tool[:128],
                    "status": STATUS_NAMES[call.status],
                    "started": call.started,
                    "startMs": batch.since_start_ms(call.start_s),
                    "ms": call.duration_ms,
                    "chars": len(call.output),
                    "waitedFor": call.waited_for or None,
                    "causedBy": call.caused_by,
                }
                for call in batch.calls
            ],
        }
        try:
            self._append(f"{jsontext.dumps(line)}\n")
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("telemetry is being lost: %s", error)
            self._failing = True

    def _append(self, text: str) -> None:
        # Opened each time so that it can be rotated, and unbuffered so that lines never mix.
        with self._path.open("ab", buffering=0) as file:
            file.write(text.encode())
