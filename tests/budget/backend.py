"""A scripted backend with one slot and a prefix cache, which speaks the three APIs."""

import asyncio
import bisect
import json
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Seen:
    path: str
    headers: dict
    body: bytes
    tokens: int = 0
    cached: int = 0
    hung_up: bool = False

    @property
    def json(self):
        return json.loads(self.body)


def prompt_of(document) -> str:
    """What a chat template would make of a request. A token is four characters of it."""

    def flat(value):
        if isinstance(value, dict):
            return "".join(flat(v) for k, v in value.items() if k not in ("cache_control", "type"))
        return "".join(map(flat, value)) if isinstance(value, list) else str(value or "")

    keys = ("system", "instructions", "tools", "messages", "input")
    return flat([document.get(key) for key in keys])


def sse(*events) -> bytes:
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    return "".join(
        f"{n}data: {json.dumps(e)}\n\n" for n, e in zip(names, events, strict=True)
    ).encode()


def chunk(delta=None, finish=None, **more):
    choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish}]
    envelope = {"id": "real", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return envelope | {"choices": choices} | more


def chat_reply(text, seen, prefill_ms):
    usage = {"prompt_tokens": seen.tokens, "completion_tokens": len(text) // 4 + 1}
    usage |= {"total_tokens": 0, "prompt_tokens_details": {"cached_tokens": seen.cached}}
    numbers = {"usage": usage} | ({"timings": {"prompt_ms": prefill_ms}} if prefill_ms else {})
    message = {"role": "assistant", "content": text}
    whole = chunk(**numbers) | {"object": "chat.completion"}
    whole["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
    events = [
        chunk({"role": "assistant"}),
        chunk({"content": text}),
        chunk(finish="stop", **numbers),
    ]
    return whole, sse(*events) + b"data: [DONE]\n\n"


def messages_reply(text, seen, _):
    usage = {"input_tokens": seen.tokens - seen.cached, "cache_read_input_tokens": seen.cached}
    whole = {"id": "real", "type": "message", "role": "assistant", "model": "m", "content": []}
    whole["usage"] = usage | {"output_tokens": 1}
    stream = sse(
        {"type": "message_start", "message": whole},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 1},
        },
        {"type": "message_stop"},
    )
    return whole | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}, stream


def responses_reply(text, seen, _):
    usage = {"input_tokens": seen.tokens, "output_tokens": 1, "total_tokens": 0}
    usage["input_tokens_details"] = {"cached_tokens": seen.cached}
    part = {"type": "output_text", "text": "", "annotations": []}
    item = {"type": "message", "id": "msg", "role": "assistant", "content": []}
    done = item | {"status": "completed", "content": [part | {"text": text}]}
    start = {"id": "real", "object": "response", "created_at": 1, "model": "m", "output": []}
    whole = start | {"status": "completed", "output": [done], "usage": usage}
    place = {"item_id": "msg", "output_index": 0, "content_index": 0}
    return whole, sse(
        {"type": "response.created", "response": start},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.content_part.added", "part": part} | place,
        {"type": "response.output_text.delta", "delta": text, "logprobs": []} | place,
        {"type": "response.output_item.done", "output_index": 0, "item": done},
        {"type": "response.completed", "response": whole},
    )


REPLIES = {"completions": chat_reply, "messages": messages_reply, "responses": responses_reply}


class Backend:
    def __init__(self):
        self.seen: list[Seen] = []
        self.cache = ""
        self.context_tokens = 10**9
        self.prefill_ms = lambda cached, new: float(new)
        """What it reports, as llama.cpp does. It takes no time."""
        self.say = lambda seen: "ok"
        self.hold = None
        """Awaited, with the request, before it answers."""
        self.script = None
        """Answers in its place, if it returns a response or a list of pauses and bytes."""

    async def __aenter__(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        seen = Seen(request.raw_path, dict(request.headers), await request.read())
        self.seen.append(seen)
        try:
            if self.hold:
                await self.hold(seen)
            answer = self.script(seen) if self.script else None
            if answer is None:
                answer = self._answer(request, seen)
            return await _stream(request, answer) if isinstance(answer, list) else answer
        except asyncio.CancelledError, ConnectionError:
            seen.hung_up = True
            raise

    def _answer(self, request, seen):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m"}]})
        document = seen.json
        prompt = prompt_of(document)
        seen.tokens = len(prompt) // 4 + 1
        if request.path.endswith("_tokens"):
            return web.json_response({"input_tokens": seen.tokens})
        if seen.tokens > self.context_tokens:
            error = {"type": "exceed_context_size_error", "message": "exceeds the context size"}
            return web.json_response({"error": error}, status=400)
        shared = bisect.bisect(
            range(1, len(prompt) + 1), False, key=lambda n: not self.cache.startswith(prompt[:n])
        )
        seen.cached, self.cache = shared // 4, prompt
        took_ms = self.prefill_ms(seen.cached, seen.tokens - seen.cached)
        whole, stream = REPLIES[request.path.rpartition("/")[2]](self.say(seen), seen, took_ms)
        return [stream] if document.get("stream") else web.json_response(whole)


async def _stream(request, parts):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    for part in parts:
        if part is None:
            request.transport.close()
        elif isinstance(part, bytes):
            await response.prepare(request)
            await response.write(part)
        else:
            await asyncio.sleep(part)
    return response
