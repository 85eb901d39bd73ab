"""Logs as JSON lines, with the id of the trace that each belongs to."""

import contextvars
import logging
import re
from datetime import UTC, datetime

from toolwave.common import jsontext
from toolwave.common.settings import Settings

traceparent = contextvars.ContextVar("traceparent", default="")
"""That of the request which is being served."""

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if found := _TRACEPARENT.match(getattr(record, "traceparent", traceparent.get())):
            line |= {"trace_id": found[1], "span_id": found[2]}
        if record.exc_info:
            line["exception"] = (
                self.formatException(record.exc_info).encode(errors="replace").decode()
            )
        return jsontext.dumps(line)


def format_logs(settings: Settings) -> None:
    if settings.log_format == "json":
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_JsonLines())
