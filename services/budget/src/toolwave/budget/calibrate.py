"""Times a backend on prompts that no cache can have seen, at doubling sizes."""

import random
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
import msgspec

from toolwave.budget.dialects.base import at, objects
from toolwave.budget.dialects.chat import Chat
from toolwave.budget.meter import Meter
from toolwave.budget.reading import Reading
from toolwave.common.jsontext import brief
from toolwave.common.upstream import Upstream
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError

FIRST_TOKENS = 256
_WORDS = (  # noqa: SIM905
    "time year people way day man thing world life hand part child eye place work week case point "
    "number group problem fact water room mother area money story month book word side kind head "
    "house service friend power hour game line end member law car city name team idea body back"
).split()
"""Each is one token in common vocabularies."""
_GROWTH = 3.0
"""How much longer a probe of twice the size may take."""
_MAX_REPLY_BYTES = 2**22


class Probe(NamedTuple):
    measurement: pb.Measurement
    planned: int
    """How many probes there will be in all, as far as is known."""


class Prober:
    def __init__(self, upstream: Upstream, key: str) -> None:
        self._upstream = upstream
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self.stopped_by = ""
        """Why there were no larger probes."""

    async def only_model(self) -> str:
        status, body = await self._fetch("GET", "/v1/models", None)
        names = [str(each.get("id")) for each in objects(at(_parsed(body), "data"))]
        if status != 200 or not names:
            raise self._refusal(status, body, "the list of models")
        if len(names) > 1:
            problem = f"the backend has several models; choose with --model: {brief(names, 500)}"
            raise ToolwaveError(Reason.INVALID_SETTING, problem)
        return names[0]

    async def probes(self, model: str, max_tokens: int, max_s: float) -> AsyncIterator[Probe]:
        """Each size is timed twice, since noise only ever slows a request."""
        await self._time(model, FIRST_TOKENS)  # The first request may have to load the model.
        deadline_s = time.monotonic() + max_s
        sizes = [size for n in range(24) if (size := FIRST_TOKENS << n) < max_tokens] + [max_tokens]
        counted, took_s = 0, 0.0
        for index, size in enumerate(sorted(sizes * 2)):
            larger = index % 2 == 0
            if index > 3 and time.monotonic() + took_s * (_GROWTH if larger else 1) > deadline_s:
                self.stopped_by = "the next would take too long; --max-seconds allows more"
                return
            try:
                reading = await self._time(model, size)
            except ToolwaveError as error:
                if not index:
                    raise
                self.stopped_by = error.message
                return
            tokens, took_s = reading.input_tokens or 0, reading.total_ms / 1000
            if index and larger and tokens - counted < (size - sizes[index // 2 - 1]) * 0.7:
                self.stopped_by = f"the backend truncates prompts at about {tokens:,} tokens"
                return
            counted = tokens
            measurement = pb.Measurement(
                input_tokens=tokens,
                cached_tokens=reading.cached_tokens or 0,
                ttft_ms=reading.total_ms,  # The reply is one token long.
                prefill_ms=reading.prefill_ms,
                total_ms=reading.total_ms,
                model=reading.model,
            )
            yield Probe(measurement, 2 * len(sizes))

    async def _time(self, model: str, tokens: int) -> Reading:
        words = random.SystemRandom().choices(_WORDS, k=tokens)
        # The system message comes first in a template, so the very first tokens differ.
        messages = [{"role": "system", "content": " ".join(words[:16])}]
        messages.append({"role": "user", "content": " ".join(words[16:])})
        request = msgspec.json.encode({"model": model, "messages": messages, "max_tokens": 1})
        start_s = time.monotonic()
        status, body = await self._fetch("POST", "/v1/chat/completions", request)
        meter = Meter(Chat(), status, "application/json")
        meter.feed(body, 0)
        reading = meter.finish((time.monotonic() - start_s) * 1000)
        if not reading.input_tokens:
            raise self._refusal(status, body, f"a prompt of about {tokens:,} tokens")
        return reading

    async def _fetch(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        try:
            async with await self._upstream.send(method, path, self._headers, body) as reply:
                data = b""
                while len(data) < _MAX_REPLY_BYTES and (chunk := await reply.content.readany()):
                    data += chunk
                return reply.status, data
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ToolwaveError(Reason.UNAVAILABLE, self._upstream.explain(error)) from None

    def _refusal(self, status: int, body: bytes, what: str) -> ToolwaveError:
        error = at(_parsed(body), "error")
        if status in (401, 403):
            why = "it wants a key; set TOOLWAVE_UPSTREAM_KEY"
        elif error:
            why = f"it says {brief(at(error, 'message') or error, 200)}"
        else:
            why = "its reply is not that of an OpenAI-compatible server; check --upstream"
        problem = f"{self._upstream.url} answered {status} for {what}: {why}"
        return ToolwaveError(Reason.UNAVAILABLE, problem)


def _parsed(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError, RecursionError:
        return None
