"""Ids and arguments as models really write them."""

import json

import pytest

from tests.dispatcher.turns import (
    chat,
    chat_response,
    messages,
    read,
    responses,
    statuses,
    texts,
    write,
)
from toolwave.client import tool


def chat_ids(answer):
    return [c["id"] for c in answer[0]["tool_calls"]], [m["tool_call_id"] for m in answer[1:]]


def responses_ids(answer):
    kinds = ("function_call", "function_call_output")
    return [[item["call_id"] for item in answer if item["type"] == kind] for kind in kinds]


def messages_ids(answer):
    calls, results = answer[0]["content"][1:], answer[1]["content"]
    return [block["id"] for block in calls], [block["tool_use_id"] for block in results]


@pytest.mark.parametrize(
    ("make", "holder", "key", "ids"),
    [
        (chat, "tool_calls", "id", chat_ids),
        (responses, "output", "call_id", responses_ids),
        (messages, "content", "id", messages_ids),
    ],
)
async def test_f8_duplicate_and_missing_ids_are_repaired(connect, folder, make, holder, key, ids):
    d = await connect()
    turn = make(*[write(f"{n}.txt", "1") for n in range(4)])
    calls = turn[holder][-4:]
    calls[0][key], calls[1][key], calls[2][key] = "c1", "c1", ""
    del calls[3][key]
    asked, answered = ids(await d.run_turn(turn))
    assert asked == answered
    assert asked[0] == "c1"
    assert len(set(filter(None, asked))) == len(list(folder.iterdir())) == 4

    again = make(write("later.txt", "1"))
    again[holder][-1][key] = "c1"
    assert ids(await d.run_turn(again))[1] == ["c1"]
    assert (folder / "later.txt").exists()


async def test_f9_empty_and_twice_encoded_arguments_run(connect, folder):
    @tool(read_only=True)
    def ping() -> str:
        return "pong"

    (folder / "a.txt").write_text("inside")
    d = await connect(ping)
    result = await d.run_batch(
        turn=chat(
            ("ping", ""),
            ("ping", "null"),
            ("read", json.dumps(json.dumps({"file_path": "a.txt"}))),
            ("read", "[1]"),
            write("c.json", '{"k": 1}'),
        )
    )
    assert statuses(result) == ["ok", "ok", "ok", "invalid", "ok"]
    assert "inside" in texts(result)[2]
    assert "a JSON object" in texts(result)[3]
    assert (folder / "c.json").read_text() == '{"k": 1}'
    for call in result.answer[0]["tool_calls"]:
        assert isinstance(json.loads(call["function"]["arguments"]), dict)


@pytest.mark.parametrize("finish_reason", ["length", "tool_calls"])
async def test_f10_cut_off_arguments_never_run(connect, folder, finish_reason):
    (folder / "keep.txt").write_text("old")
    d = await connect()
    whole = '{"file_path":"keep.txt","content":"ne\\u00e9w"}'
    for end in range(1, len(whole)):
        answer = await d.run_turn(
            chat_response(("write", whole[:end]), finish_reason=finish_reason)
        )
        assert "cut off" in answer[1]["content"], whole[:end]
        assert json.loads(answer[0]["tool_calls"][0]["function"]["arguments"]) == {}
    assert (folder / "keep.txt").read_text() == "old"


@pytest.mark.parametrize(
    "make",
    [
        lambda *calls: chat_response(*calls, finish_reason="length"),
        lambda *calls: responses(*calls, status="incomplete"),
        lambda *calls: messages(*calls, stop_reason="max_tokens"),
        lambda *calls: messages(*calls, stop_reason=None),
    ],
)
async def test_f10_a_cut_off_turn_changes_nothing(connect, folder, make):
    (folder / "keep.txt").write_text("old")
    d = await connect()
    result = await d.run_batch(turn=make(read("keep.txt"), write("a", "1"), write("keep.txt", "n")))
    assert statuses(result) == ["ok", "invalid", "invalid"]
    assert [file.read_text() for file in folder.iterdir()] == ["old"]


async def test_an_invalid_write_protects_what_it_could_have_touched(connect, folder):
    d = await connect()
    result = await d.run_batch(turn=chat(("write", {"file_path": "a"}), write("b", "1")))
    assert statuses(result) == ["invalid", "skipped"]
    assert '"content" is a required property' in texts(result)[0]
    assert not list(folder.iterdir())


async def test_an_unknown_tool_is_told_the_real_ones(connect):
    d = await connect()
    result = await d.run_batch(turn=chat(("raed", {}), ("web_fetch", {"url": "x"})))
    assert 'there is no tool "raed"; use one of: read,' in texts(result)[0]
    assert "--allow web" in texts(result)[1]
