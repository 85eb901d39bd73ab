"""Turns come in as each SDK's own objects, and the answers fit that SDK's request types."""

import anthropic.types as anthropic
import pydantic
import pytest
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionFunctionToolParam,
    ChatCompletionMessageParam,
)
from openai.types.responses import FunctionToolParam, Response, ResponseInputItemParam

from tests.dispatcher.turns import chat, chat_response, messages, responses, steps
from toolwave.client import Image, Reason, ToolError, ToolwaveError, tool

PICTURE = Image("image/png", b"\x89PNG\r\n\x1a\n")


@tool(writes="thing")
def act(how: str) -> object:
    """Does a thing."""
    if how == "badly":
        raise ToolError("no")
    return {"well": "fine", "silently": None, "visibly": ["look", PICTURE], "as data": {"a": 1}}[
        how
    ]


CALLS = [
    *(("act", {"how": how}) for how in ("well", "silently", "visibly", "as data")),
    ("run_tools", steps(("act", {"how": "visibly"}))),
    ("act", {"how": "badly"}),
    ("act", {"how": "well"}),
    ("missing", {}),
]


def through(kind, value):
    """What is left of `value` after validation as `kind`, with its lazy iterables read."""

    def settled(item):
        if isinstance(item, dict):
            return {key: settled(each) for key, each in item.items()}
        if isinstance(item, str) or not hasattr(item, "__iter__"):
            return item
        return [settled(each) for each in item]

    adapter = pydantic.TypeAdapter(list[kind])
    return settled(adapter.validate_python(value))


@pytest.mark.parametrize(
    ("make", "reply_type", "message_type"),
    [
        (chat_response, ChatCompletion, ChatCompletionMessageParam),
        (responses, Response, ResponseInputItemParam),
        (messages, anthropic.Message, anthropic.MessageParam),
    ],
)
async def test_answers_fit_the_sdk(connect, make, reply_type, message_type):
    d = await connect(act)
    answer = await d.run_turn(reply_type.model_validate(make(*CALLS)))
    assert through(message_type, answer) == answer
    assert str(answer).count(PICTURE.base64) == 2
    assert "Error: Not executed:" in str(answer)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai", ChatCompletionFunctionToolParam),
        ("openai-responses", FunctionToolParam),
        ("anthropic", anthropic.ToolParam),
    ],
)
async def test_tool_schemas_fit_the_sdk(connect, name, kind):
    schemas = (await connect(act)).tool_schemas(name)
    assert through(kind, schemas) == schemas
    names = [schema.get("function", schema)["name"] for schema in schemas]
    assert names == "act read grep glob write edit bash read_output run_tools".split()  # noqa: SIM905


async def test_a_good_assistant_message_comes_back_unchanged(connect):
    d = await connect(act)
    call = ("act", '{ "how":   "well" }')
    message = chat(call) | {"reasoning_content": "hm", "vendor": {"big": 2**63 + 1}}
    assert (await d.run_turn(message))[0] == message
    assert (await d.run_turn(responses(call)))[:2] == responses(call)["output"]
    reply = messages(CALLS[0])
    assert (await d.run_turn(reply))[0] == {"role": "assistant", "content": reply["content"]}


async def test_anthropic_results_say_which_failed(connect):
    d = await connect(act)
    _, results = await d.run_turn(messages(CALLS[0], CALLS[5], CALLS[6]))
    assert [block.get("is_error") for block in results["content"]] == [None, True, True]


async def test_a_reply_without_calls_is_just_appended(connect):
    d = await connect()
    message = {"role": "assistant", "content": "Done."}
    assert await d.run_turn(message | {"tool_calls": []}) == [message]


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("batch", "reason", "words"),
    [
        ({"turn": "hello"}, Reason.INVALID_JSON, "line 1, column 1"),
        ({"turn": {"role": "user", "content": "hi"}}, Reason.UNKNOWN_FORMAT, "assistant message"),
        ({"turn": {"error": {"message": "busy"}}}, Reason.UNKNOWN_FORMAT, "provider's error"),
        ({"turn": {"role": "assistant", "tool_calls": [1]}}, Reason.UNKNOWN_FORMAT, "objects"),
        ({"turn": chat(*[CALLS[0]] * 1001)}, Reason.TOO_LARGE, "turn_max_calls"),
        ({"turn": nested(101)}, Reason.TOO_DEEP, "100 levels"),
        ({"turn": nested(200_000)}, Reason.TOO_DEEP, "100 levels"),
        ({"turn": {"role": object()}}, Reason.INVALID_JSON, "holds a"),
        ({"steps": []}, Reason.EMPTY_BATCH, "no steps"),
        ({"steps": steps(*[CALLS[0]] * 33)}, Reason.TOO_LARGE, "max_steps"),
        ({"steps": steps(CALLS[0], maxParallel=0)}, Reason.INVALID_REQUEST, "maxParallel"),
        ({"steps": steps(CALLS[0], stopOnErrors=1)}, Reason.INVALID_REQUEST, "stopOnErrors"),
    ],
)
async def test_a_bad_batch_is_refused_whole(connect, batch, reason, words):
    ran = []
    d = await connect(tool(lambda how: ran.append(how), name="act", read_only=True))
    with pytest.raises(ToolwaveError, match=words) as refused:
        await d.run_batch(**batch)
    assert refused.value.reason == reason
    await d.run_turn(chat(("act", {"how": "next"})))
    assert ran == ["next"]
