"""Each backend's numbers, wherever it puts them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.budget.backend import chunk, sse
from tests.processes import ROOT
from toolwave.budget.dialects import dialect_for
from toolwave.budget.meter import Meter
from toolwave.wire.errors import ToolwaveError
from toolwave.wire.model_http import MODEL_PATHS

CHAT, RESPONSES, MESSAGES, OLLAMA, GENERATE = MODEL_PATHS


def streamed(path, *timed):
    dialect = dialect_for(path)
    meter = Meter(dialect, 200, dialect.stream_type)
    for at_ms, event in timed:
        line = path in (OLLAMA, GENERATE)
        data = event if isinstance(event, bytes) else None
        data = data or (json.dumps(event).encode() + b"\n" if line else sse(event))
        for byte in data:
            meter.feed(bytes([byte]), at_ms)
    return meter.finish(5000)


def whole(path, document):
    meter = Meter(dialect_for(path), 200, "application/json")
    meter.feed(b"\n\n" + json.dumps(document).encode(), 10)
    return meter.finish(5000)


def block(kind, **fields):
    return {"type": f"content_block_{kind}", "index": 0, **fields}


@pytest.mark.parametrize(
    ("path", "opening", "first"),
    [
        (CHAT, chunk({"role": "assistant", "content": ""}), chunk({"reasoning_content": "hm"})),
        (CHAT, chunk({"content": None, "tool_calls": []}), chunk({"reasoning": "hm"})),
        (CHAT, chunk(), chunk({"tool_calls": [{"index": 0, "function": {"name": "f"}}]})),
        (MESSAGES, {"type": "ping"}, block("delta", delta={"thinking": "hm"})),
        (
            MESSAGES,
            block("start", content_block={"type": "text", "text": ""}),
            block("start", content_block={"type": "tool_use", "name": "f"}),
        ),
        (
            RESPONSES,
            {"type": "response.output_item.added", "item": {"type": "message"}},
            {"type": "response.reasoning_text.delta", "delta": "hm"},
        ),
        (
            RESPONSES,
            {"type": "response.created", "response": {}},
            {"type": "response.output_item.added", "item": {"type": "function_call"}},
        ),
        (
            OLLAMA,
            {"message": {"content": ""}, "done": False},
            {"message": {"thinking": "hm"}, "done": False},
        ),
        (GENERATE, {"response": "", "done": False}, {"response": "a", "done": False}),
    ],
)
def test_f20_ttft_ends_at_the_first_token_of_any_kind(path, opening, first):
    start = [(10, opening), (200, b": keep-alive\r\n\r\n")]
    assert streamed(path, *start, (600, first), (1500, first)).ttft_ms == 600
    assert streamed(path, *start).ttft_ms is None


OPENAI = {"prompt_tokens": 9000, "prompt_tokens_details": {"cached_tokens": 8000}}
ANTHROPIC = {
    "input_tokens": 400,
    "cache_read_input_tokens": 8000,
    "cache_creation_input_tokens": 600,
}
REPLIES = {
    "OpenAI, SGLang": (CHAT, {"choices": [], "usage": OPENAI}, None),
    "vLLM": (
        CHAT,
        {
            "choices": [],
            "usage": OPENAI,
            "metrics": {"time_to_first_token_ms": 7, "queue_time_ms": 9},
        },
        7,
    ),
    "llama.cpp": (
        CHAT,
        {"choices": [], "timings": {"prompt_n": 1000, "cache_n": 8000, "prompt_ms": 7}},
        7,
    ),
    "Ollama /v1": (
        CHAT,
        {"choices": [], "usage": OPENAI, "timings": {"prompt_n": 9000, "prompt_ms": 7}},
        7,
    ),
    "DeepSeek": (
        CHAT,
        {"choices": [], "usage": {"prompt_tokens": 9000, "prompt_cache_hit_tokens": 8000}},
        None,
    ),
    "Responses": (
        RESPONSES,
        {
            "output": [],
            "usage": {"input_tokens": 9000, "input_tokens_details": {"cached_tokens": 8000}},
        },
        None,
    ),
    "Anthropic": (MESSAGES, {"type": "message", "usage": ANTHROPIC}, None),
    "Ollama": (
        OLLAMA,
        {
            "done": True,
            "prompt_eval_count": 9000,
            "prompt_eval_cached_count": 8000,
            "prompt_eval_duration": 7_000_000,
        },
        7,
    ),
}


@pytest.mark.parametrize("name", REPLIES)
def test_f22_every_backend_means_the_same(name):
    path, document, prefill_ms = REPLIES[name]
    for reading in (whole(path, document), streamed(path, (1, document))):
        assert (reading.input_tokens, reading.cached_tokens, reading.error) == (9000, 8000, "")
        assert reading.prefill_ms == pytest.approx(prefill_ms)


@pytest.mark.parametrize(
    "later",
    [
        {"output_tokens": 5},
        ANTHROPIC,
        {"input_tokens": 400},
        {"input_tokens": 50_000, "cache_read_input_tokens": 0, "server_tool_use": {"searches": 2}},
    ],
)
def test_f22_anthropics_counts_are_never_added_up(later):
    start = {"type": "message_start", "message": {"usage": ANTHROPIC}}
    reading = streamed(MESSAGES, (1, start), (2, {"type": "message_delta", "usage": later}))
    assert (reading.input_tokens, reading.cached_tokens) == (9000, 8000)


def test_f22_what_is_missing_or_impossible_is_unknown():
    usage = {"prompt_tokens": 9000, "prompt_tokens_details": None}
    assert whole(CHAT, {"choices": [], "usage": usage}).cached_tokens is None
    for count in (0, -1, "9", 10, 1e99):
        assert whole(CHAT, {"usage": OPENAI | {"prompt_tokens": count}}).input_tokens is None


@pytest.mark.parametrize(
    ("name", "counts", "ttft_ms"),
    [
        ("01-chat-cold", (715, 0), 3141.5),
        ("03-chat-no-usage", (715, 714), 113.6),
        ("08-messages-warm", (715, 702), None),
        ("09-responses-warm", (715, 702), None),
    ],
)
def test_recorded_llama_streams(name, counts, ttft_ms):
    folder = ROOT.parent / "shared/backends/streams"
    if not folder.exists():
        pytest.skip("the recordings are not here; test_llama.py uses the real server")
    entry = next(e for e in json.loads((folder / "index.json").read_text()) if e["name"] == name)
    events = (folder / f"{name}.response.sse").read_bytes().split(b"\n\n")
    timed = zip(entry["data_line_ms"], (event + b"\n\n" for event in events), strict=False)
    reading = streamed(entry["path"], *timed)
    assert (reading.input_tokens, reading.cached_tokens) == counts
    assert reading.ttft_ms == ttft_ms if ttft_ms else reading.ttft_ms


KEYS = st.sampled_from(
    "type role content text messages input output usage choices delta message response item tools "  # noqa: SIM905
    "tool_calls function timings done system call_id content_block error model".split()
)
JSON = st.recursive(
    st.none() | st.integers(-1, 9) | KEYS | st.sampled_from(["tool_use", "tool_result", "tool"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.dictionaries(KEYS, JSON), st.lists(st.dictionaries(KEYS, JSON), max_size=3))
def test_no_shape_of_json_breaks_a_dialect(document, items):
    for path in MODEL_PATHS:
        meter = Meter(dialect_for(path), 200, dialect_for(path).stream_type)
        meter.feed(sse({"type": "x"} | document) + json.dumps(document).encode() + b"\n\n", 1)
        assert meter.between_events
        assert meter.finish(1).fault() is None
        for body in (document, document | {"messages": items, "input": items}):
            try:
                conversation = dialect_for(path).read(json.dumps(body).encode())
            except ToolwaveError:
                continue
            assert len(conversation.marks("")) == len(conversation.items)
            assert conversation.shape().size >= 0
