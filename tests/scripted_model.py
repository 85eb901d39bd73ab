"""A model on loopback that streams text and tool calls, as a function of the request says.

async with ScriptedModel(lambda seen: "done" if results(seen) else Call("ls", {})) as model:
    ...  # Point an agent at model.url; afterwards model.seen holds its requests.
"""

import json
from dataclasses import dataclass, field
from uuid import uuid4

from aiohttp import web

from tests.budget.backend import REPLIES, Backend, chunk, sse


@dataclass
class Call:
    name: str
    arguments: dict
    namespace: str = ""
    """Only Responses has them. Codex puts each MCP server's tools in one."""
    id: str = field(default_factory=lambda: f"call_{uuid4().hex[:12]}")


class ScriptedModel(Backend):
    """`decide` gets a `Seen`, and returns a text, a `Call` or a list of those."""

    def __init__(self, decide):
        super().__init__()
        self._decide, self._fault = decide, None

    async def __aexit__(self, *_):
        await super().__aexit__()
        if self._fault:
            raise self._fault

    def _answer(self, request, seen):
        api = request.path.rpartition("/")[2]
        if api not in REPLIES and not api.endswith(("models", "_tokens")):
            return web.Response(status=404)
        plain = super()._answer(request, seen)
        if not isinstance(plain, list):
            return plain
        try:
            parts = self._decide(seen)
        except Exception as fault:
            # An agent would retry a 500 for minutes, and the test would never show why.
            self._fault = self._fault or fault
            return web.json_response({"error": {"message": repr(fault)}}, status=400)
        parts = parts if isinstance(parts, list) else [parts]
        output_tokens = len(str(parts)) // 4 + 1
        return [_STREAMS[api](parts, seen, output_tokens)]


def results(seen) -> dict[str, str]:
    """The tool results in a request, oldest first, by call id."""
    document, found = seen.json, {}
    for message in document.get("messages") or document["input"]:
        if message.get("role") == "tool":
            found[message["tool_call_id"]] = text_of(message["content"])
        elif "output" in message:
            found[message["call_id"]] = text_of(message["output"])
        elif isinstance(blocks := message.get("content"), list):
            found |= {b["tool_use_id"]: text_of(b["content"]) for b in blocks if "tool_use_id" in b}
    return found


def text_of(content) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _chat(parts, seen, output_tokens):
    deltas = [{"role": "assistant"}, *({"content": p} for p in parts if isinstance(p, str))]
    calls = [part for part in parts if isinstance(part, Call)]
    for index, call in enumerate(calls):
        opening = {"id": call.id, "type": "function", "function": {"name": call.name}}
        rest = {"function": {"arguments": json.dumps(call.arguments)}}
        deltas += [{"tool_calls": [{"index": index} | each]} for each in (opening, rest)]
    usage = {
        "prompt_tokens": seen.tokens,
        "prompt_tokens_details": {"cached_tokens": seen.cached},
        "completion_tokens": output_tokens,
        "total_tokens": seen.tokens + output_tokens,
    }
    last = chunk(finish="tool_calls" if calls else "stop", usage=usage)
    return sse(*map(chunk, deltas), last) + b"data: [DONE]\n\n"


def _responses(parts, seen, output_tokens):
    start = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1, "model": "m"}
    events, output = [("created", {"response": start | {"output": []}})], []
    for index, part in enumerate(parts):
        if isinstance(part, Call):
            item = {"type": "function_call", "id": f"fc_{uuid4().hex}", "call_id": part.id}
            item |= {"name": part.name, "arguments": ""}
            item |= {"namespace": part.namespace} if part.namespace else {}
            whole = {"arguments": json.dumps(part.arguments)}
            middle = [
                ("function_call_arguments.delta", {"delta": whole["arguments"]}),
                ("function_call_arguments.done", whole),
            ]
        else:
            item = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant"}
            item |= {"content": []}
            empty = {"type": "output_text", "text": "", "annotations": []}
            whole = {"content": [empty | {"text": part}]}
            middle = [
                ("content_part.added", {"part": empty, "content_index": 0}),
                ("output_text.delta", {"delta": part, "content_index": 0, "logprobs": []}),
            ]
        output.append(item | whole | {"status": "completed"})
        place = {"output_index": index}
        events += [
            ("output_item.added", {"item": item} | place),
            *((kind, more | place | {"item_id": item["id"]}) for kind, more in middle),
            ("output_item.done", {"item": output[-1]} | place),
        ]
    usage = {
        "input_tokens": seen.tokens,
        "input_tokens_details": {"cached_tokens": seen.cached},
        "output_tokens": output_tokens,
        "total_tokens": seen.tokens + output_tokens,
    }
    end = start | {"status": "completed", "output": output, "usage": usage}
    events.append(("completed", {"response": end}))
    return sse(
        *(
            {"type": f"response.{kind}", "sequence_number": n} | more
            for n, (kind, more) in enumerate(events)
        )
    )


def _messages(parts, seen, output_tokens):
    usage = {"input_tokens": seen.tokens - seen.cached, "cache_read_input_tokens": seen.cached}
    start = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": "m"}
    start |= {"content": [], "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}]
    for index, part in enumerate(parts):
        if isinstance(part, Call):
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(part.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": part}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    reason = "tool_use" if any(isinstance(part, Call) for part in parts) else "end_turn"
    end = {"delta": {"stop_reason": reason}, "usage": {"output_tokens": output_tokens}}
    return sse(*events, {"type": "message_delta"} | end, {"type": "message_stop"})


_STREAMS = {"completions": _chat, "responses": _responses, "messages": _messages}
