"""Damaged input for the parsers that are ours. FUZZ_EXAMPLES=100000 makes a long run."""

import contextlib
import copy
import json
import os
import random

import pytest

from tests.budget.backend import sse
from tests.dispatcher import test_streams, turns
from toolwave.client import Dispatcher, ToolwaveError, tool
from toolwave.dispatcher.effects import Template

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "1500"))
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**70,
    "",
    " ",
    "{",
    "}",
    "{}",
    '"{}"',
    "\0",
    "é😀",
    "*",
    [],
    {},
    [[]],
    [{}],
]
ODD += [{"$from": 0}, {"$from": [], "pointer": 1}, "tool_use", "function_call", "message", "length"]
KEYS = ["type", "id", "index", "name", "role", "content", "error", "status", "function", "custom"]
CALLS = [("put", {"key": "a", "value": [1]}), ("get", {"key": "a"})]
STEPS = turns.steps(
    turns.step(CALLS[1], label="x"), turns.step(("put", {"key": {"$from": "x"}}), after=[0])
)
CALLS += [("run_tools", STEPS), ("run_parallel", {"tasks": [{"prompt": "p"}]})]
STREAMS = [test_streams.chat_events, test_streams.anthropic_events, test_streams.responses_events]

pytestmark = pytest.mark.timeout(120 + EXAMPLES / 50)


def damaged(rng, document):
    root = [copy.deepcopy(document)]
    for _ in range(rng.randint(1, 3)):
        places, holders = [], [root]
        for holder in holders:
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                holders += [holder[key]] if isinstance(holder[key], dict | list) else []
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        value = copy.deepcopy(rng.choice([rng.choice(ODD), rng.choice(ODD), other[other_key]]))
        how = rng.randrange(5)
        if how == 0 and holder is not root:
            del holder[key]
        elif how == 1 and isinstance(holder, dict):
            holder[rng.choice(KEYS)] = value
        elif how == 1 and holder is not root:
            holder.insert(key, value)
        elif how == 2 and isinstance(holder[key], str):
            holder[key] = holder[key][: rng.randrange(len(holder[key]) + 1)]
        else:
            holder[key] = value
    return root[0]


@tool(writes="db:{key}", schema={"type": "object"})
async def put(**_):
    return "put"


@tool(reads="file:{key}", schema={"type": "object"})
async def get(**_):
    return "got"


@tool(schema={"type": "object"})
async def subagent(**_):
    return "did"


def example(rng, kind):
    if kind == "steps":
        return {"steps": json.dumps(damaged(rng, STEPS))}
    if kind == "turns":
        shape = rng.choice([turns.chat, turns.chat_response, turns.responses, turns.messages])
        return {"turn": json.dumps(damaged(rng, shape(*CALLS)))}
    events = list(rng.choice(STREAMS)(CALLS, "normal"))
    if kind == "events":
        events = damaged(rng, events)
        return {
            "turn": test_streams.flow(*map(json.dumps, events if isinstance(events, list) else []))
        }
    data = bytearray(sse(*events))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 40])] = rng.choice(
            [b"", b"\n", b"\n\n", b"\xff", b'"', b"}", b":"]
        )
    cut = rng.randrange(len(data))
    return {"turn": test_streams.flow(bytes(data[:cut]), bytes(data[cut:]))}


@pytest.mark.parametrize("kind", ["turns", "steps", "events", "bytes"])
async def test_a_damaged_batch_is_answered_whole_or_refused(kind, caplog):
    answered = 0
    async with Dispatcher(tools=[put, get, subagent]) as d:
        caplog.clear()
        for seed in range(EXAMPLES):
            try:
                result = await d.run_batch(**example(random.Random(seed), kind))
            except ToolwaveError as error:
                reason = error.reason
            else:
                reason, answered = "", answered + 1
                ids = [call.id for call in result.calls]
                assert kind == "steps" or (len(set(ids)) == len(ids) and all(ids)), seed
                assert all(call.text for call in result.calls), seed
            assert reason not in ("INTERNAL", "UNAVAILABLE"), seed
            assert not caplog.records, seed
    assert answered > EXAMPLES / 4


def test_any_template_is_refused_or_fills():
    parts = ["file:", "{", "}", "{a}", "{a.b}", "{ a }", "/", "..", "*", ":", "~", " ", "é", "\0"]
    for seed in range(EXAMPLES * 5):
        rng = random.Random(seed)
        text, template = "".join(rng.choices(parts, k=rng.randint(0, 6))), None
        with contextlib.suppress(ValueError):
            template = Template(text)
        if template:
            value = rng.choice([*ODD, "../x", ["a", "b"], {"b": ["c", 1]}])
            resources = template.fill({"a": value}, "/w")
            assert resources, seed
            for resource in resources:
                if resource.startswith("file:"):
                    assert resource[5] in "/*", seed
                    assert ".." not in resource.split("/"), seed
