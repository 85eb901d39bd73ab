"""The backend that the agents use. It takes only so many requests at once."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import aiohttp

from toolwave.common import jsontext
from toolwave.common.settings import Settings
from toolwave.common.upstream import Upstream, upstream_url
from toolwave.dispatcher.tool import ToolFailure
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.budget_link import BudgetLink
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

_WORTH_RETRYING = (408, 429, 500, 502, 503, 504, 529)
_RETRY_DELAYS_S = (1.0, 4.0)
_ERROR_BYTES = 2000


class Model:
    def __init__(self, settings: Settings, budget: Callable[[], BudgetLink]) -> None:
        if not (settings.agent_url and settings.agent_model):
            problem = "agent_url and agent_model go together; set both, or neither"
            raise ToolwaveError(Reason.INVALID_SETTING, problem)
        url = upstream_url(settings.agent_url)
        self.settings, self._budget = settings, budget
        self._upstream = Upstream(url, "--agent-url")
        self._slots = asyncio.Semaphore(
            settings.agent_max_requests or (8 if url.scheme == "https" else 1)
        )
        self._key = key = os.environ.get("TOOLWAVE_AGENT_KEY", "").strip()
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if settings.agent_api == "anthropic":
            self._path = "/v1/messages"
            self._headers |= {"anthropic-version": "2023-06-01", "x-api-key": key}
        else:
            # A URL with a path is a whole base, as in an SDK: not all end in /v1.
            self._path = "/chat/completions" if url.path.strip("/") else "/v1/chat/completions"
            self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._records: set[asyncio.Task[None]] = set()

    def body(self, system: str, messages: list[Any], tools: list[Any]) -> bytes:
        settings = self.settings
        body: dict[str, Any] = {"model": settings.agent_model, "stream": True, "tools": tools}
        if settings.agent_api == "anthropic":
            body |= {"system": system, "messages": messages}
            body |= {
                "max_tokens": settings.agent_max_tokens,
                "cache_control": {"type": "ephemeral"},
            }
        else:
            body["messages"] = [{"role": "system", "content": system}, *messages]
            body["stream_options"] = {"include_usage": True}
        return jsontext.dumps(body).encode()

    async def stream(self, body: bytes, principal: str, traceparent: str) -> AsyncGenerator[bytes]:
        """The reply's bytes. Raises ToolFailure."""
        async with self._slots:
            for delay_s in (*_RETRY_DELAYS_S, None):
                try:
                    with self._measured(body, principal, traceparent) as (raw, note):
                        sent = self._upstream.send("POST", self._path, self._headers, body)
                        async with await sent as reply:
                            raw.status, raw.content_type = reply.status, reply.content_type
                            if reply.status == 200:
                                async for chunk in reply.content.iter_any():
                                    yield note(chunk)
                                return
                            said = (await reply.content.read(_ERROR_BYTES)).decode(errors="replace")
                except (aiohttp.ClientError, TimeoutError) as error:
                    raise ToolFailure(self._upstream.explain(error)) from None
                if delay_s is None or raw.status not in _WORTH_RETRYING:
                    said = said.replace(self._key, "[key]") if self._key else said
                    raise ToolFailure(f"the agent's model answered {raw.status}: {said[:500]}")
                await asyncio.sleep(delay_s)

    async def close(self) -> None:
        await asyncio.gather(*self._records)
        await self._upstream.close()

    @contextlib.contextmanager
    def _measured(
        self, body: bytes, principal: str, traceparent: str
    ) -> Iterator[tuple[pb.RawReply, Callable[[bytes], bytes]]]:
        asked = pb.ModelRequest(
            route=str(self._upstream.url), path=self._path, body=body, principal=principal
        )
        record = pb.RecordRequestRequest(request=asked, traceparent=traceparent, sent_original=True)
        start_s = time.monotonic()

        def note(chunk: bytes) -> bytes:
            record.reply.chunks.add(at_ms=(time.monotonic() - start_s) * 1000, data=chunk)
            return chunk

        try:
            yield record.reply, note
        finally:
            record.reply.total_ms = (time.monotonic() - start_s) * 1000
            task = spawn(self._record(record), "record")
            self._records.add(task)
            task.add_done_callback(self._records.discard)

    async def _record(self, record: pb.RecordRequestRequest) -> None:
        try:
            await self._budget().record_request(record)
        except ToolwaveError as error:
            log.warning("an agent's request was not measured: %s", error)
