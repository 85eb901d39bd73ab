"""Builds spans and metrics from recorded times, after the request that they describe."""

import asyncio
import functools
import importlib
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
lazy from opentelemetry.exporter.prometheus import PrometheusMetricReader
lazy from prometheus_client import start_http_server

from toolwave.wire.errors import Reason, ToolwaveError

log = logging.getLogger("toolwave")

_BUCKETS = {
    # The conventions' own buckets stop at 82 s, and a cold prefill can take far longer.
    "s": [0.001, 0.005, *(0.01 * 2**n for n in range(18)), 2400, 3600],
    "{token}": [4**n for n in range(14)],
}
_DELAY_S = 0.1
_MAX_WAITING = 10_000
_MAX_QUEUED_SPANS = 20_000
"""Two turns of 1,000 calls would overflow the SDK's default."""


class Recorder:
    def __init__(
        self,
        tracer: trace.Tracer,
        meter: metrics.Meter,
        shutdowns: Sequence[Callable[[], object]] = (),
    ) -> None:
        wanted = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
        self.captures_content = wanted.lower() in ("true", "span_only", "span_and_event")
        self._tracer, self._meter, self._shutdowns = tracer, meter, shutdowns
        self._histogram = functools.cache(
            lambda name, unit: meter.create_histogram(
                name, unit, explicit_bucket_boundaries_advisory=_BUCKETS[unit]
            )
        )
        self._waiting: deque[Callable[[], object]] = deque(maxlen=_MAX_WAITING)
        self._timer: asyncio.TimerHandle | None = None
        self._thread = ThreadPoolExecutor(1, "toolwave-spans")
        self._epoch_s = time.time() - time.monotonic()

    def later(self, work: Callable[[], object]) -> None:
        """`work` runs in a thread, and is the place to call the other methods."""
        self._waiting.append(work)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_S, self._hand_over)

    def span(
        self,
        name: str,
        parent: Context | str,
        start_s: float,
        end_s: float,
        attributes: Mapping[str, Any],
        *,
        error: str = "",
        client: bool = False,
        begun: Context | None = None,
    ) -> Context:
        """`parent` is a span that this returned, or a traceparent. Times are `time.monotonic`'s."""
        begun = begun or self.begin(name, parent, start_s, client=client)
        span = trace.get_current_span(begun)
        span.set_attributes(_present({**attributes, "error.type": error}))
        if error:
            span.set_status(trace.StatusCode.ERROR)
        span.end(self._ns(end_s))
        return begun

    def begin(
        self, name: str, parent: Context | str, start_s: float, *, client: bool = False
    ) -> Context:
        """For a span that must be known before its end. It may be called from any thread."""
        if isinstance(parent, str):
            parent = TraceContextTextMapPropagator().extract({"traceparent": parent})
        kind = trace.SpanKind.CLIENT if client else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, kind, start_time=self._ns(start_s))
        return trace.set_span_in_context(span, parent)

    def traceparent(self, span: Context) -> str:
        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, span)
        return headers.get("traceparent", "")

    def measure(self, name: str, value: float, labels: Mapping[str, Any], unit: str = "s") -> None:
        self._histogram(name, unit).record(value, _present(labels))

    def watch(self, name: str, read: Callable[[], int], *, total: bool = False) -> None:
        """A level, or a running total, which is read in another thread when it is exported."""
        callbacks = [lambda _: [metrics.Observation(read())]]
        if total:
            self._meter.create_observable_counter(name, callbacks)
        else:
            self._meter.create_observable_gauge(name, callbacks)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for work in (self._drain, *self._shutdowns):
            await asyncio.wrap_future(self._thread.submit(work))
        self._thread.shutdown()

    def _hand_over(self) -> None:
        self._timer = None
        self._thread.submit(self._drain)

    def _drain(self) -> None:
        self._epoch_s = time.time() - time.monotonic()
        while self._waiting:
            try:
                self._waiting.popleft()()
            except Exception:
                log.exception("could not record a span")

    def _ns(self, moment_s: float) -> int:
        return round((self._epoch_s + moment_s) * 1e9)


def hosted() -> Recorder:
    return Recorder(trace.get_tracer("toolwave"), metrics.get_meter("toolwave"))


def exporting(service: str, for_traces: str, for_metrics: str) -> Recorder:
    named = Resource.create({"service.name": f"toolwave-{service}"})
    resource = named.merge(OTELResourceDetector().detect())
    tracer: trace.Tracer = trace.NoOpTracer()
    shutdowns: list[Callable[[], object]] = []
    if for_traces:
        tracers = TracerProvider(resource=resource)
        tracer = tracers.get_tracer("toolwave")
        shutdowns.append(tracers.shutdown)
        exporter = _exporter(for_traces, "trace_exporter.OTLPSpanExporter", ConsoleSpanExporter)
        size = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _MAX_QUEUED_SPANS
        tracers.add_span_processor(BatchSpanProcessor(exporter, size))
    if for_metrics == "prometheus":
        return Recorder(tracer, _scraped_meters().get_meter("toolwave"), shutdowns)
    readers = []
    if for_metrics:
        name = "metric_exporter.OTLPMetricExporter"
        readers.append(
            PeriodicExportingMetricReader(_exporter(for_metrics, name, ConsoleMetricExporter))
        )
    meters = MeterProvider(readers, resource)
    return Recorder(tracer, meters.get_meter("toolwave"), [*shutdowns, meters.shutdown])


@functools.cache
def _scraped_meters() -> MeterProvider:
    """One for the process, since its services share the port."""
    host = os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost"
    port = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT") or "9464"
    try:
        start_http_server(int(port), host)
    except (OSError, ValueError, OverflowError) as error:
        problem = (
            f"cannot serve metrics on {host}:{port}: {error}; set OTEL_EXPORTER_PROMETHEUS_PORT"
        )
        raise ToolwaveError(Reason.INVALID_SETTING, problem) from None
    return MeterProvider([PrometheusMetricReader()])


def _exporter(kind: str, otlp_name: str, console: Callable[..., Any]) -> Any:
    if kind == "console":
        return console(out=sys.stderr)
    if kind not in ("grpc", "http/protobuf"):
        raise ToolwaveError(
            Reason.INVALID_SETTING,
            f"the OTEL_* variables ask for {kind!r}; the exporters are otlp, prometheus, console "
            "and none, and the protocols are grpc and http/protobuf",
        )
    module, name = otlp_name.split(".")
    package = f"opentelemetry.exporter.otlp.proto.{kind.removesuffix('/protobuf')}"
    return getattr(importlib.import_module(f"{package}.{module}"), name)()


def _present(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}
