"""OpenTelemetry, set up from the standard `OTEL_*` variables. With none, it is not imported."""

import os
import sys

lazy from toolwave.common import recorder
lazy from toolwave.common.recorder import Recorder


def start_tracing(service: str) -> Recorder | None:
    """In a program that has set up OpenTelemetry itself, its providers are used."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    traces, metrics = _exporter("TRACES"), _exporter("METRICS")
    api = sys.modules.get("opentelemetry.trace")
    hosted = api is not None and hasattr(api.get_tracer_provider(), "add_span_processor")
    if not (traces or metrics or hosted):
        return None
    return recorder.hosted() if hosted else recorder.exporting(service, traces, metrics)


def _exporter(signal: str) -> str:
    """`console`, `prometheus`, an OTLP protocol, or nothing."""

    def otlp(name: str) -> str | None:
        get = os.environ.get
        return get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or get(f"OTEL_EXPORTER_OTLP_{name}")

    chosen = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    return {"otlp": otlp("PROTOCOL") or "grpc", "none": ""}.get(chosen, chosen)
