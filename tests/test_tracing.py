"""Spans and metrics, and that no secret gets into them or anywhere else."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import openai
import pytest

from tests.budget.agent import user
from tests.budget.backend import Backend
from tests.components.jaeger import Jaeger
from tests.components.llama import Llama
from tests.dispatcher.turns import bash, chat, read, steps, write
from tests.processes import ROOT, refusal, toolwave
from toolwave.client import Dispatcher

TRACE = "ab" * 16
PARENT = f"00-{TRACE}-{'cd' * 8}-01"


def printed(log):
    """What the console exporters wrote."""
    decoder, found = json.JSONDecoder(), []
    for start in (n + 1 for n in range(len(log)) if log.startswith("\n{", n)):
        found.append(decoder.raw_decode(log, start)[0])
    return found


async def test_one_turn_is_one_trace_and_holds_no_secret(start, folder, state_dir):
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"}
    async with Backend() as backend:
        backend.say = lambda seen: "SECRET reply"
        proxy = start("proxy", "--upstream", backend.url, "--hard-ceiling-tokens", 1, env=env)
        server = start("serve", "--workspace", folder, "--allow", "write,shell", env=env)
        async with openai.AsyncOpenAI(
            base_url=f"http://{proxy.address}/v1", api_key="SECRET"
        ) as llm:
            for prompt in ("SECRET one", "SECRET two"):
                messages = [{"role": "system", "content": prompt}, user("SECRET request")]
                headers = {"traceparent": PARENT}
                stream = await llm.chat.completions.create(
                    model="m", messages=messages, stream=True, extra_headers=headers
                )
                assert [chunk async for chunk in stream]
        reader, writer = await asyncio.open_connection(*proxy.address.split(":"))
        writer.write(b"GET / HTTP/1.1\r\nAuthorization: Bearer SECRET\x00\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    async with Dispatcher(server.address) as d:
        calls = [write("a", "SECRET"), ("run_tools", steps(read("a"))), ("SECRET", {})]
        await d.run_turn(chat(*calls, bash("echo SECRET > b")), session="s", traceparent=PARENT)
    assert (proxy.stop(), server.stop()) == (0, 0)

    everything = proxy.log + server.log
    assert "SECRET" not in everything
    assert not [file for file in state_dir.glob("budget*") if b"SECRET" in file.read_bytes()]
    records = printed(proxy.log) + printed(server.log)
    spans = {record["name"]: record for record in records if "name" in record}
    assert {span["context"]["trace_id"] for span in spans.values()} == {f"0x{TRACE}"}
    for child, parent in [
        ("generate", "chat m"),
        ("execute_tool write", "batch"),
        ("batch run_tools", "execute_tool run_tools"),
        ("execute_tool read", "batch run_tools"),
    ]:
        assert spans[child]["parent_id"] == spans[parent]["context"]["span_id"]
    model_call = spans["chat m"]["attributes"]
    assert model_call["gen_ai.usage.input_tokens"] == backend.seen[-1].tokens
    assert model_call["gen_ai.usage.cache_read.input_tokens"] == backend.seen[-1].cached
    assert model_call["gen_ai.server.time_to_first_token"] > 0
    assert model_call["gen_ai.latency.time_in_model_prefill"] > 0
    waited = spans["execute_tool run_tools"]["attributes"]["toolwave.call.waited_for"]
    assert waited == "conflict: call 0 (write)"
    skipped = spans["execute_tool bash"]["attributes"]["toolwave.call.skipped_for"]
    assert skipped == "failure: call 2 (invalid)"
    buckets = {
        metric["name"]: metric["data"]["data_points"][0].get("explicit_bounds", [None])[-1]
        for record in records
        for resource in record.get("resource_metrics", ())
        for scope in resource["scope_metrics"]
        for metric in scope["metrics"]
    }
    assert (
        buckets["gen_ai.server.time_to_first_token"] == buckets["toolwave.batch.duration"] == 3600
    )


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)


def test_in_process_it_joins_the_programs_own_provider():
    program = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from toolwave.client import BlockingDispatcher, tool
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
print()
with BlockingDispatcher(tools=[tool(lambda: 1, name="one", reads="x")]) as d:
    with trace.get_tracer("app").start_as_current_span("turn"):
        d.run_tools([{"tool": "one"}])
"""
    spans = {span["name"]: span for span in printed(python(program))}
    assert spans["batch run_tools"]["parent_id"] == spans["turn"]["context"]["span_id"]
    assert "execute_tool one" in spans


def test_with_no_exporter_opentelemetry_is_not_even_imported():
    program = """
import sys
from toolwave.client import BlockingBudget, BlockingDispatcher
with BlockingDispatcher() as d, BlockingBudget():
    d.run_tools([{"tool": "read_output"}], session="s")
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    assert python(program) == "[]\n"


def test_an_unknown_exporter_is_refused():
    env = os.environ | {"OTEL_TRACES_EXPORTER": "zipkin"}
    assert "otlp, prometheus, console and none" in refusal(
        toolwave("serve", "--listen", "127.0.0.1:0", env=env)
    )


@pytest.mark.components
async def test_a_real_turn_is_whole_in_a_real_jaeger(start, folder, tmp_path):
    """With TRACE_PICTURE set to a file, it also takes the picture for the docs."""
    with contextlib.ExitStack() as stack:
        jaeger, llama = stack.enter_context(Jaeger(tmp_path)), stack.enter_context(Llama(tmp_path))
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_endpoint}
        proxy = start("proxy", "--upstream", llama.url, env=env)
        server = start("serve", "--workspace", folder, "--allow", "write,shell", env=env)
        # The model is too small to write a batch, so the example's stands in for its calls.
        batch = json.loads((ROOT / "examples/batch.json").read_text())
        program = f"""
import openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, export
from toolwave.client import BlockingDispatcher
provider = TracerProvider(resource=Resource.create({{"service.name": "agent"}}))
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter("{jaeger.otlp_endpoint}")))
llm = openai.OpenAI(base_url="http://{proxy.address}/v1", api_key="k")
create = llm.chat.completions.create
with BlockingDispatcher("{server.address}") as d:
    with provider.get_tracer("agent").start_as_current_span("turn") as span:
        inject(headers := {{}})
        messages = [{{"role": "user", "content": "Build, test and release the greeter. " * 60}}]
        options = {{"max_tokens": 8, "stream": True, "extra_headers": headers}}
        list(create(model="smollm2", messages=messages, **options))
        d.run_tools({batch!r})
print(trace.format_trace_id(span.get_span_context().trace_id))
"""
        trace_id = python(program).strip()
        assert (proxy.stop(), server.stop()) == (0, 0)
        found = jaeger.trace(trace_id, spans=5 + len(batch["steps"]))
        if picture := os.environ.get("TRACE_PICTURE"):
            jaeger.screenshot(trace_id, picture, 1400, 680)
        metrics = {metric.name for metric in jaeger.metrics}
    services = {process["serviceName"] for process in found["processes"].values()}
    assert services == {"agent", "toolwave-budget", "toolwave-dispatcher"}
    tags = [{tag["key"]: tag["value"] for tag in span["tags"]} for span in found["spans"]]
    (model_call,) = (each for each in tags if each.get("gen_ai.operation.name") == "chat")
    assert int(model_call["gen_ai.usage.input_tokens"]) > 400
    assert float(model_call["gen_ai.latency.time_in_model_prefill"]) > 0
    assert "failure: step 4 (bash)" in [each.get("toolwave.call.skipped_for") for each in tags]
    assert {"toolwave.prefill.duration", "toolwave.batch.duration"} <= metrics
