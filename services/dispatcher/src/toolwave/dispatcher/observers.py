"""Who hears of a finished batch: the log, the telemetry file and OpenTelemetry."""

import logging
from functools import partial

from toolwave.common.quotas import Quota
from toolwave.common.settings import Settings
from toolwave.common.tracing import start_tracing
from toolwave.dispatcher.batch import Batch, Call
from toolwave.dispatcher.spans import begin_call, record_batch
from toolwave.dispatcher.telemetry import Telemetry

log = logging.getLogger("toolwave")

_LEVELS = {
    "toolwave.open_streams": "streams",
    "toolwave.open_batches": "batches",
    "toolwave.open_bytes": "size_bytes",
    "toolwave.overloaded": "refused",
}


def _total(quotas: dict[str, Quota], field: str) -> int:
    return sum(getattr(quota, field) for quota in list(quotas.values()))


class Observers:
    def __init__(self, settings: Settings, quotas: dict[str, Quota]) -> None:
        self._telemetry = Telemetry(settings.telemetry_path) if settings.telemetry_path else None
        self._recorder = start_tracing("dispatcher")
        self._logs = settings.log_format == "json"
        self.any = bool(self._telemetry or self._recorder or self._logs)
        if self._recorder:
            for name, field in _LEVELS.items():
                self._recorder.watch(name, partial(_total, quotas, field), total=field == "refused")

    def record(self, batch: Batch, parent: Call | None) -> None:
        """`parent` is the call that it is nested in, if that is still running."""
        if self._logs and not batch.inner:
            origin = batch.origin
            fields = {"principal": origin.principal, "session": origin.session, "kind": batch.kind}
            numbers = {
                "ok": batch.ok,
                "calls": len(batch.calls),
                "ms": batch.since_start_ms(batch.end_s),
            }
            log.info("batch", extra={"fields": fields | numbers, "traceparent": origin.traceparent})
        if self._telemetry:
            self._telemetry.record(batch)
        if self._recorder and parent:
            parent.ended_children = [*parent.ended_children, batch]
        elif recorder := self._recorder:
            recorder.later(partial(record_batch, recorder, batch, batch.origin.traceparent))

    def traceparent(self, batch: Batch, call: Call) -> str:
        """For what a running call sends to another service."""
        if recorder := self._recorder:
            return recorder.traceparent(begin_call(recorder, batch, call))
        return batch.origin.traceparent

    async def close(self) -> None:
        if self._recorder:
            await self._recorder.close()
