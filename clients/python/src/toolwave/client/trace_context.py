"""The caller's place in a trace, if it uses OpenTelemetry."""

import sys


def current_traceparent() -> str:
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not (span := api.get_current_span().get_span_context()).is_valid:
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
