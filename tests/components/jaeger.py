"""A real Jaeger behind an OTLP endpoint.

conda-forge's Jaeger predates OTLP, so a bridge in this process hands it spans in Zipkin's format.
Links and event attributes are lost on the way, and every attribute's value becomes a string.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.components import HOST, free_ports, installed, open_url, running
from tests.processes import wait_for

# All are set, even the unused, because the defaults are fixed ports on every interface.
TCP_FLAGS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
]
UDP_FLAGS = [
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
]


class Jaeger:
    def __init__(self, folder: Path, otlp_host=HOST):
        self._folder, self._otlp_host = Path(folder), otlp_host
        self.metrics: list[Metric] = []

    def trace(self, trace_id_hex: str, spans=1, patience_s=30) -> dict:
        """Jaeger's JSON for the trace, once it has at least that many spans."""
        trace = {"spans": []}

        def complete():
            try:
                with open_url(f"{self.url}/api/traces/{trace_id_hex}", timeout=10) as reply:
                    trace.update(json.load(reply)["data"][0])
            except HTTPError as error:
                error.close()
                if error.code != 404:
                    raise
            return len(trace["spans"]) >= spans

        try:
            wait_for(complete, patience_s)
        except AssertionError:
            names = [span["operationName"] for span in trace["spans"]]
            raise AssertionError(f"expected {spans} spans in {trace_id_hex}, got {names}") from None
        return trace

    def screenshot(self, trace_id_hex: str, path: Path, width=1400, height=500) -> None:
        if not (chromium := shutil.which("chromium")):
            raise FileNotFoundError("a screenshot needs chromium on PATH; install it first")
        # Otherwise a wrong id gives a picture of Jaeger's error page.
        self.trace(trace_id_hex)
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as profile:
            picture = Path(profile, "trace.png").absolute()
            command = [
                chromium,
                *("--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run"),
                # Chromium refuses to start its sandbox as root.
                *(["--no-sandbox"] if os.geteuid() == 0 else []),
                # Left alone, it calls its makers' servers.
                *("--disable-background-networking", "--disable-component-update"),
                *("--disable-sync", "--disable-quic", "--no-proxy-server"),
                f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
                f"--user-data-dir={profile}",
                f"--window-size={width},{height}",
                # The page fetches the trace only after it has loaded.
                "--virtual-time-budget=8000",
                f"--screenshot={picture}",
                f"{self.url}/trace/{trace_id_hex}",
            ]
            done = subprocess.run(command, capture_output=True, text=True, timeout=90)
            assert picture.exists(), f"chromium took no screenshot:\n{done.stderr}"
            shutil.move(picture, path)

    def __enter__(self):
        ports = free_ports(len(TCP_FLAGS)) + free_ports(len(UDP_FLAGS), socket.SOCK_DGRAM)
        flags = {f: f"{HOST}:{port}" for f, port in zip(TCP_FLAGS + UDP_FLAGS, ports, strict=True)}
        flags["reporter.grpc.host-port"] = flags["collector.grpc-server.host-port"]
        self.url = f"http://{flags['query.http-server.host-port']}"
        with ExitStack() as stack:
            stack.enter_context(
                running(
                    [installed("bin/jaeger-all-in-one"), *(f"--{f}={v}" for f, v in flags.items())],
                    log=self._folder / f"jaeger-{ports[0]}.log",
                    health_url=f"http://{flags['admin.http.host-port']}",
                    # It would send traces of its own queries to whoever has the default port.
                    env=os.environ | {"JAEGER_DISABLED": "true"},
                )
            )
            bridge = grpc.server(stack.enter_context(ThreadPoolExecutor(2)))
            trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
                _SpanBridge(f"http://{flags['collector.zipkin.host-port']}/api/v2/spans"), bridge
            )
            metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(
                _MetricKeeper(self.metrics), bridge
            )
            port = bridge.add_insecure_port(f"{self._otlp_host}:0")
            self.otlp_endpoint = f"http://{self._otlp_host}:{port}"
            bridge.start()
            stack.callback(lambda: bridge.stop(grace=None).wait())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


class _MetricKeeper(metrics_service_pb2_grpc.MetricsServiceServicer):
    def __init__(self, metrics: list[Metric]):
        self._metrics = metrics

    def Export(self, request, context):
        for source in request.resource_metrics:
            for scope in source.scope_metrics:
                self._metrics.extend(scope.metrics)
        return metrics_service_pb2.ExportMetricsServiceResponse()


class _SpanBridge(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, zipkin_url: str):
        self._zipkin_url = zipkin_url

    def Export(self, request, context):
        spans = [
            _zipkin_span(span, _tags(source.resource.attributes)["service.name"])
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        headers = {"Content-Type": "application/json"}
        open_url(Request(self._zipkin_url, json.dumps(spans).encode(), headers), timeout=10).close()
        return trace_service_pb2.ExportTraceServiceResponse()


def _zipkin_span(span: Span, service: str) -> dict:
    tags = _tags(span.attributes)
    if span.status.code == Status.STATUS_CODE_ERROR:
        tags["error"] = "true"
    # Kept so that a test for leaked prompts sees everything that a status carries.
    if span.status.message:
        tags["otel.status_description"] = span.status.message
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parentId": span.parent_span_id.hex(),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        # Zipkin's shortest duration is a microsecond.
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "kind": {Span.SPAN_KIND_SERVER: "SERVER", Span.SPAN_KIND_CLIENT: "CLIENT"}.get(
            span.kind, ""
        ),
        "localEndpoint": {"serviceName": service},
        "tags": tags,
        "annotations": [
            {"timestamp": event.time_unix_nano // 1000, "value": event.name}
            for event in span.events
        ],
    }


def _tags(attributes) -> dict[str, str]:
    values = {attribute.key: _plain(attribute.value) for attribute in attributes}
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items()}


def _plain(value):
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_plain(item) for item in value.array_value.values]
        case "bytes_value" | "kvlist_value" as kind:
            return str(getattr(value, kind))
        case kind:
            return getattr(value, kind)
