"""A backend with one slot and a prefix cache, which stands where the proxy's HTTP client does."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import msgspec

from bench.compaction import workload
from tests.budget.backend import chunk, sse
from toolwave.budget.conversation import Json
from toolwave.budget.curve import Curve
from toolwave.common.upstream import Upstream

_BATCH_TOKENS = 2048
"""llama-server's default. It finishes the batch that it is on when a client hangs up."""


class Machine(NamedTuple):
    name: str
    prefill: Curve
    token_ms: float
    token_ms_per_depth: float

    def writing_s(self, depth: int, tokens: int) -> float:
        return tokens * (self.token_ms + self.token_ms_per_depth * depth) / 1000


# Prefill is the predictor's fit to published rows. The first two machines' generation is a line
# through their tg32 rows, in llama.cpp's benches/; that of the other two is assumed.
GPUS = [
    Machine("DGX Spark", Curve(4.93, 0.3168, 1.214e-5, 8, 34_816), 16.4, 5.1e-4),
    Machine("M2 Ultra", Curve(46.8, 0.3334, 1.594e-5, 8, 34_816), 7.7, 7.6e-5),
    Machine("RTX 3090 Ti", Curve(16.9, 0.7200, 1.984e-5, 64, 32_768), 27, 1.5e-4),
    Machine("A100", Curve(20.0, 0.07883, 3.290e-6, 8, 1_000_000), 12, 8e-5),
]


def rendered(message: Json) -> str:
    """What a chat template makes of a message. A token is four characters of it."""
    calls = "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    return f"<|{message['role']}|>\n{message.get('content') or ''}{calls}<|end|>\n"


class Reply:
    """As much of aiohttp's response as the proxy uses."""

    status, content_type = 200, "text/event-stream"

    def __init__(self) -> None:
        self.headers: dict[str, str] = {}
        self.content, self.closed = self, False
        self.chunks: asyncio.Queue[bytes] = asyncio.Queue()

    async def iter_any(self) -> AsyncIterator[bytes]:
        while data := await self.chunks.get():
            yield data

    def is_eof(self) -> bool:
        return self.chunks.empty()

    def close(self) -> None:
        self.closed = True

    release = close

    async def __aenter__(self) -> Reply:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Scripted(Upstream):
    """Says what the script says. A subclass decides how long that takes."""

    def __init__(self, summary_tokens: int) -> None:
        self.next_reply: Json = {}
        self.prompt: list[Json] = []
        """The messages of the agent's latest request, as they arrived."""
        self.loses_cache = False
        """When the next request comes, so that no work in a pause can make up for it."""
        self.token_ratio = 1.0
        """The backend's count over four characters a token, so that all meet the same limit."""
        self.held_up_s = 0.0
        """The longest that a request has waited for the slot, where that is known."""
        self._summary_tokens = summary_tokens
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Reply:
        document, reply = msgspec.json.decode(body), Reply()
        messages, most = document["messages"], document.get("max_tokens", math.inf)
        if most == math.inf:
            self.prompt, said = messages, self.next_reply
        elif most < self._summary_tokens:
            said = {"role": "assistant", "content": "the " * most}
        else:
            notes = workload.summary("".join(map(rendered, messages)), self._summary_tokens)
            said = {"role": "assistant", "content": notes}
        lost, self.loses_cache = self.loses_cache, False
        task = asyncio.create_task(self._answer(messages, said, lost, reply))
        self._tasks.add(task)
        task.add_done_callback(lambda _: reply.chunks.put_nowait(b""))
        return reply

    def now_s(self) -> float:
        return time.monotonic()

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)

    async def _answer(self, messages: list[Json], said: Json, lost: bool, reply: Reply) -> None:
        raise NotImplementedError


def opening(said: Json) -> bytes:
    calls = [call | {"index": 0} for call in said.get("tool_calls", ())]
    return sse(chunk(said | {"tool_calls": calls}))


def ending(said: Json, timings: Json) -> bytes:
    return sse(chunk(finish="tool_calls" if "tool_calls" in said else "stop", timings=timings))


class Simulated(Scripted):
    def __init__(self, machine: Machine, summary_tokens: int) -> None:
        super().__init__(summary_tokens)
        self._machine, self._slot, self._cache = machine, asyncio.Lock(), ""

    async def _answer(self, messages: list[Json], said: Json, lost: bool, reply: Reply) -> None:
        came_s = time.monotonic()
        async with self._slot:
            self.held_up_s = max(self.held_up_s, time.monotonic() - came_s)
            prompt, curve = "".join(map(rendered, messages)), self._machine.prefill
            tokens = len(prompt) // 4
            done = cached = 0 if lost else min(_shared_chars(prompt, self._cache) // 4, tokens - 1)
            await asyncio.sleep(curve.a / 1000)
            while done < tokens and not reply.closed:
                batch = min(_BATCH_TOKENS, tokens - done)
                await asyncio.sleep((curve.prefill_ms(done, batch) - curve.a) / 1000)
                done += batch
            self._cache = prompt[: 4 * done]
            if reply.closed:
                return
            reply.chunks.put_nowait(opening(said))
            written = len(rendered(said)) // 4
            for start in range(0, written, 4):
                await asyncio.sleep(self._machine.writing_s(tokens, min(4, written - start)))
                if reply.closed:
                    return
            self._cache = prompt + rendered(said)
            timings = {"cache_n": cached, "prompt_n": tokens - cached, "predicted_n": written}
            timings["prompt_ms"] = curve.prefill_ms(cached, tokens - cached)
            reply.chunks.put_nowait(ending(said, timings))


def _shared_chars(one: str, other: str) -> int:
    shared, step = 0, 2**16
    while step:
        piece = one[shared : shared + step]
        if len(piece) == step and other.startswith(piece, shared):
            shared += step
        else:
            step //= 2
    return shared
