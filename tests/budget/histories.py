"""Conversations in each API's shape, and a check of them that shares no code with the product."""

import json
from dataclasses import dataclass

from tests.budget.agent import words

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SYSTEM = "You are a coding agent. Never push."
TOOLS = [{"type": "function", "name": "read", "function": {"name": "read"}}]


@dataclass
class Round:
    """The model calls tools and gets their results, perhaps with a remark of the user's."""

    results: list[str]
    said: str = ""
    remark: str = ""
    thinks: bool = False


@dataclass
class Answer:
    said: str


def rounds(count, tokens=300, said_tokens=0, seed=0, **more):
    return [
        Round([f"out {n} {words(tokens, n)}"], words(said_tokens, n).strip(), **more)
        for n in range(seed, seed + count)
    ]


def document(api, script, system=SYSTEM, **more):
    """`script` holds the user's texts, rounds and answers."""
    history = []
    for n, part in enumerate(script):
        if isinstance(part, str):
            history.append({"role": "user", "content": part})
        elif isinstance(part, Answer):
            history.append({"role": "assistant", "content": part.said})
        else:
            calls = {f"call_{n}_{m}": result for m, result in enumerate(part.results)}
            history += {"chat": _chat, "responses": _responses, "messages": _messages}[api](
                part, calls
            )
    base = {"model": "m", "tools": TOOLS, "stream": True}
    if api == "chat":
        return base | {"messages": [{"role": "system", "content": system}, *history]} | more
    if api == "responses":
        return base | {"instructions": system, "input": history} | more
    return base | {"system": system, "max_tokens": 100, "messages": history} | more


def _chat(part, calls):
    function = {"name": "read", "arguments": "{}"}
    tool_calls = [{"id": name, "type": "function", "function": function} for name in calls]
    thinking = {"reasoning_content": "hm"} if part.thinks else {}
    return [
        {"role": "assistant", "content": part.said or None, "tool_calls": tool_calls} | thinking,
        *({"role": "tool", "tool_call_id": name, "content": text} for name, text in calls.items()),
        *([{"role": "user", "content": part.remark}] if part.remark else []),
    ]


def _responses(part, calls):
    reasoning = {
        "type": "reasoning",
        "id": f"rs_{min(calls)}",
        "summary": [],
        "encrypted_content": "e",
    }
    return [
        *([reasoning] if part.thinks else []),
        *([{"role": "assistant", "content": part.said}] if part.said else []),
        *(
            {"type": "function_call", "call_id": n, "name": "read", "arguments": "{}"}
            for n in calls
        ),
        *({"type": "function_call_output", "call_id": n, "output": t} for n, t in calls.items()),
        *([{"role": "user", "content": part.remark}] if part.remark else []),
    ]


def _messages(part, calls):
    thinking = [
        {"type": "thinking", "thinking": "hm", "signature": min(calls), "unknown": [1.5]},
        {"type": "redacted_thinking", "data": "e"},
    ]
    asks = [
        *(thinking if part.thinks else []),
        *([{"type": "text", "text": part.said}] if part.said else []),
        *({"type": "tool_use", "id": name, "name": "read", "input": {}} for name in calls),
    ]
    answers = [{"type": "tool_result", "tool_use_id": n, "content": t} for n, t in calls.items()]
    answers += [{"type": "text", "text": part.remark}] if part.remark else []
    return [{"role": "assistant", "content": asks}, {"role": "user", "content": answers}]


def history_of(sent):
    return sent.get("messages") or sent["input"]


def assert_well_formed(sent):
    """Each call is answered once, and before anyone says anything else."""
    events = []
    for message in history_of(sent):
        content, role = message.get("content"), message.get("role")
        assert content or role is None or message.get("tool_calls")
        if "call_id" in message:
            events.append(("result" if "output" in message else "call", message["call_id"]))
        elif role == "tool":
            events.append(("result", message["tool_call_id"]))
        elif role != "system":
            for block in content if isinstance(content, list) else [{}]:
                kind = {"tool_use": "call", "tool_result": "result"}.get(block.get("type"))
                events.append(
                    (kind or role or "reasoning", block.get("id") or block.get("tool_use_id"))
                )
            events += [("call", call["id"]) for call in message.get("tool_calls", ())]
    assert events[0][0] == "user"
    waiting = set()
    for (kind, name), following in zip(events, [*events[1:], ("end", None)], strict=True):
        if kind == "call":
            waiting.add(name)
        elif kind == "result":
            waiting.remove(name)
        else:
            assert not waiting
            assert kind != "reasoning" or following[0] in ("assistant", "call")
    assert not waiting


def holds(sent, text):
    return json.dumps(text)[1:-1] in json.dumps(sent)
