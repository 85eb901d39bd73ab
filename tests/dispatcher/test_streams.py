"""Streamed turns: what starts early, what waits, and what a broken stream leaves undone."""

import asyncio
import json
import time

import anthropic
import openai
import pytest

from tests.budget.backend import chunk, sse
from tests.dispatcher.turns import read, statuses, texts, write
from tests.processes import ROOT
from tests.scripted_model import Call, ScriptedModel
from toolwave.client import BlockingDispatcher, CancelToken, ToolwaveError, tool
from toolwave.common.formats import turn_of
from toolwave.common.formats.events import EventReader
from toolwave.common.formats.streams import Assembler, assemble

RECORDED = sorted((ROOT.parent / "shared/backends/streams").glob("*.sse"))


def piece(arguments="", name=None, **more):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}} | more]})


def chat_events(calls, end):
    for n, (name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        yield from (piece(text[:5], name, index=n, id=f"c{n}"), piece(text[5:], index=n))
    if end:
        yield chunk(finish={"normal": "tool_calls", "length": "length"}[end])


def anthropic_events(calls, end):
    yield {"type": "message_start", "message": {"role": "assistant", "content": []}}
    for n, (name, arguments) in enumerate(calls):
        block = {"type": "tool_use", "id": f"c{n}", "name": name, "input": {}}
        yield {"type": "content_block_start", "index": n, "content_block": block}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        yield {"type": "content_block_delta", "index": n, "delta": delta}
        yield {"type": "content_block_stop", "index": n}
    if end:
        reason = {"normal": "tool_use", "length": "max_tokens"}[end]
        yield {"type": "message_delta", "delta": {"stop_reason": reason}}


def responses_events(calls, end):
    yield {"type": "response.created", "response": {}}
    for n, (name, arguments) in enumerate(calls):
        item = {"type": "function_call", "call_id": f"c{n}", "name": name, "arguments": ""}
        yield {"type": "response.output_item.added", "output_index": n, "item": item}
        whole = item | {"arguments": json.dumps(arguments), "status": "completed"}
        yield {"type": "response.output_item.done", "output_index": n, "item": whole}
    if end:
        kind = {"normal": "completed", "length": "incomplete"}[end]
        yield {"type": f"response.{kind}", "response": {}}


each_format = pytest.mark.parametrize("events", [chat_events, anthropic_events, responses_events])


async def flow(*items):
    """Yields the events, and awaits or raises what stands between them."""
    for item in items:
        if isinstance(item, Exception):
            raise item
        if callable(item):
            await asyncio.wait_for(item(), 20)
        else:
            yield item
            await asyncio.sleep(0)


@each_format
async def test_a_read_starts_early_and_a_write_waits_for_the_end(connect, folder, events):
    looked = asyncio.Event()

    @tool(reads="web")
    async def look() -> str:
        looked.set()
        return "seen"

    async def nothing_is_written():
        await looked.wait()
        await asyncio.sleep(0.05)
        assert not (folder / "a").exists()

    d = await connect(look)
    *body, last = events([write("a", "1"), ("look", {}), read("a")], "normal")
    shown = []
    result = await d.run_batch(turn=flow(*body, nothing_is_written, last), on_chunk=shown.append)
    assert texts(result)[1:] == ["seen", "1"]
    assert [call.id for call in result.calls] == ["c0", "c1", "c2"]
    assert shown == [*body, last]


@each_format
@pytest.mark.parametrize("end", [None, "length"])
async def test_a_stream_that_is_cut_off_has_run_no_write(connect, folder, events, end):
    (folder / "old").write_text("x")
    d = await connect()
    calls = [write("a", "1"), read("old"), write("b", "2")]
    result = await d.run_batch(turn=flow(*events(calls, end)))
    assert statuses(result) == ["invalid", "ok", "invalid"]
    assert "cut off" in texts(result)[0]
    assert [path.name for path in folder.iterdir()] == ["old"]


async def test_a_stream_that_is_cancelled_from_within_ends_the_run(connect):
    async def gives_up():
        yield piece('{"file_path": "a", "content": ""}', "write", index=0, id="a")
        raise asyncio.CancelledError

    assert statuses(await (await connect()).run_batch(turn=gives_up())) == ["cancelled"]


@each_format
async def test_a_stream_that_raises_has_run_no_write(connect, folder, events):
    d = await connect()
    with pytest.raises(ConnectionError):
        await d.run_turn(flow(*events([write("a", "1")], "normal"), ConnectionError()))
    assert not (folder / "a").exists()


async def test_a_cancel_in_mid_stream_answers_the_calls_so_far(connect, folder):
    d, token = await connect(), CancelToken()

    async def cancel_and_hang():
        token.cancel()
        await asyncio.Event().wait()

    events = chat_events([write("a", "1")], None)
    result = await d.run_batch(turn=flow(*events, cancel_and_hang), cancel=token)
    assert statuses(result) == ["cancelled"]
    assert result.answer[1]["tool_call_id"] == result.answer[0]["tool_calls"][0]["id"]
    assert not (folder / "a").exists()


A = B = '{"file_path":'


@pytest.mark.parametrize(
    "pieces",
    [
        [(A, "a", 0), ('"a.txt"}', None, 0), (B, "b", 0), ('"b.txt"}', None, 0)],
        [(A, "a", None), ('"a.txt"}', None, None), (B, "b", None), ('"b.txt"}', None, None)],
        [(A, "a", 1), (B, "b", 3), ('"a.txt"}', None, 1), ('"b.txt"}', None, 3)],
        [(A, "a", 0), (B, "b", 0), ('"a.txt"}', "a", 0), ('"b.txt"}', "b", 0)],
        [(A, "x", 0), ('"a.txt"}', "x", 0), (B, "x", 1), ('"b.txt"}', "x", 1)],
    ],
    ids=["both at 0", "no indices", "interleaved", "interleaved by id", "one id"],
)
async def test_f11_calls_with_wrong_indices_stay_apart(connect, folder, pieces):
    for name in "ab":
        (folder / f"{name}.txt").write_text(name)
    events = [
        piece(text, "read" if text == A else None, id=call_id, index=index)
        for text, call_id, index in pieces
    ]
    result = await (await connect()).run_batch(turn=flow(*events, chunk(finish="tool_calls")))
    assert texts(result) == ["a", "b"]
    assert len({call.id for call in result.calls}) == 2


@pytest.mark.parametrize("call", [write("a", "1"), read("old")])
async def test_a_call_that_goes_on_after_its_end_is_invalid(connect, folder, call):
    (folder / "old").write_text("x" * 200_000)
    more = [lambda: asyncio.sleep(0.1), piece('{"more": 1}', index=0), chunk(finish="tool_calls")]
    result = await (await connect()).run_batch(turn=flow(*chat_events([call], None), *more))
    assert statuses(result) == ["invalid"]
    assert "must be JSON" in result.answer[1]["content"]
    assert not (folder / "a").exists()


async def test_raw_bytes_with_a_damaged_event_write_nothing(connect, folder):
    start, end = (piece(text, "write", index=0) for text in ('{"file_path":"a","content":"', '"}'))
    data = sse(start) + b'data: {"choices": [{"del\n\n' + sse(end, chunk(finish="tool_calls"))
    assert statuses(await (await connect()).run_batch(turn=flow(data))) == ["invalid"]
    assert not (folder / "a").exists()


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([], "no event"),
        ([{"error": {"message": "overloaded"}}], "overloaded"),
        ([{"choices": [7]}], "has the event"),
        ([[1]], "has the event"),
        (list(chat_events([read("a")] * 3, "normal")), "turn_max_calls"),
    ],
)
async def test_a_bad_stream_is_refused(connect, events, said):
    d = await connect(turn_max_calls=2)
    with pytest.raises(ToolwaveError, match=said):
        await d.run_turn(flow(*events))
    assert statuses(await d.run_batch(turn=flow(*chat_events([write("a", "")], "normal")))) == [
        "ok"
    ]


def test_long_arguments_full_of_braces_take_linear_time():
    assembler, started = Assembler(), time.process_time()
    assembler.feed(piece('{"content":"', "write", index=0, id="a"))
    for _ in range(100_000):
        assembler.feed(piece("if (a) {b}", index=0))
        assert not assembler.take_calls()
    assert time.process_time() - started < 10  # Parsing at each brace would take minutes.


@pytest.mark.parametrize("path", RECORDED or [None])
def test_a_recorded_stream_parses_when_split_at_any_byte(path):
    data = path.read_bytes() if path else sse(*chat_events([write("é", "ü")], "normal"))
    whole = EventReader().feed(data)
    for at in range(len(data)):
        reader = EventReader()
        assert reader.feed(data[:at]) + reader.feed(data[at:]) == whole
    turn = turn_of(assemble(whole))
    assert not any(call.problem for call in turn.calls)
    if path and "tool-calls" in path.name:
        assert [call.arguments["city"] for call in turn.calls] == ["Oslo", "Paris"]
    elif path:
        assert turn.answer([])[0]["content"]


def two_calls(_):
    return ["Looking.", Call("write", {"file_path": "a", "content": "1"}), Call(*read("a"))]


ASK = {"model": "m", "messages": [{"role": "user", "content": "go"}]}


@pytest.mark.parametrize("helper", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_the_sdks_streams(connect, api, helper):
    d = await connect()
    async with ScriptedModel(two_calls) as model:
        sdk = anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI
        url = model.url if api == "messages" else f"{model.url}/v1"
        async with sdk(base_url=url, api_key="k") as llm:
            maker, ask = {
                "chat": lambda: (llm.chat.completions, ASK),
                "responses": lambda: (llm.responses, {"model": "m", "input": "go"}),
                "messages": lambda: (llm.messages, ASK | {"max_tokens": 99}),
            }[api]()
            opened = maker.stream(**ask) if helper else await maker.create(**ask, stream=True)
            async with opened as stream:
                result = await d.run_batch(turn=stream)
    assert (statuses(result), texts(result)[1]) == (["ok", "ok"], "1")
    assert json.dumps(result.answer).count("Looking.") == 1
    assert "parsed" not in json.dumps(result.answer)


async def test_the_blocking_client_takes_a_blocking_stream(folder):
    def work(url):
        with (
            BlockingDispatcher(workspace=folder, allow="write") as d,
            openai.OpenAI(base_url=f"{url}/v1", api_key="k") as llm,
        ):
            return d.run_turn(llm.chat.completions.create(**ASK, stream=True))

    async with ScriptedModel(two_calls) as model:
        assert (await asyncio.to_thread(work, model.url))[-1]["content"] == "1"


@pytest.mark.parametrize("reason", ["abort", "repetition", "error", "model_length"])
async def test_only_a_normal_end_lets_a_write_run(connect, reason):
    events = [*chat_events([write("a", "1")], None), chunk(finish=reason)]
    assert statuses(await (await connect()).run_batch(turn=flow(*events))) == ["invalid"]


def test_whole_calls_with_one_index_and_no_ids_stay_apart():
    events = [piece(json.dumps({"n": n}), "f", index=0, id="") for n in (1, 2)]
    assert [call.arguments["n"] for call in turn_of(assemble(events)).calls] == [1, 2]
