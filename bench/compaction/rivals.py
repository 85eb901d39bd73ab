"""The ways to keep a session under its limit. Each takes the agent's history and gets a reply."""

import asyncio
import math
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from multidict import CIMultiDict

from bench.compaction.backend import Scripted, rendered
from bench.compaction.workload import Size
from toolwave.budget import costs
from toolwave.budget.compaction.summarising import INSTRUCTION
from toolwave.budget.conversation import Json
from toolwave.budget.dialects import dialect_for
from toolwave.budget.meter import replayed
from toolwave.budget.proxy.flight import Backend, Flight, Sent
from toolwave.budget.proxy.pauses import Pauses
from toolwave.budget.service import BudgetService
from toolwave.common.settings_sources import load_settings

PATH = "/v1/chat/completions"
CHAT = dialect_for(PATH)


def body(messages: list[Json], **more: object) -> bytes:
    return msgspec.json.encode({"model": "m", "stream": True, "messages": messages} | more)


def tokens_of(messages: list[Json]) -> int:
    return sum(len(rendered(message)) for message in messages) // 4


def retain_tokens(size: Size) -> int:
    return min(costs.RETAIN_TOKENS, size.limit_tokens // 4)


class Uncompacted:
    """Ignores the limit, as only a backend with a context large enough could."""

    def __init__(self, backend: Scripted, size: Size) -> None:
        self.backend, self.size = backend, size

    async def ask(self, history: list[Json]) -> float:
        """Return the time of the first token, once the reply has ended."""
        reply = await self.backend.send("POST", PATH, {}, body(await self.shortened(history)))
        times_s = [self.backend.now_s() async for _ in reply.iter_any()]
        return times_s[0]

    async def shortened(self, history: list[Json]) -> list[Json]:
        return history

    def count(self, messages: list[Json]) -> int:
        return round(tokens_of(messages) * self.backend.token_ratio)

    async def summarise(self, prompt: str) -> str:
        request = body([{"role": "user", "content": prompt}], max_tokens=self.size.summary_tokens)
        reply = await self.backend.fetch(PATH, {}, request, 3600, whole=True)
        return replayed(CHAT, reply, keep=True).turn().answer([])[0]["content"]

    async def close(self) -> None:
        pass


class Usual(Uncompacted):
    """Summarises the old part under a fresh prompt. It keeps the same tail as toolwave."""

    def __init__(self, backend: Scripted, size: Size) -> None:
        super().__init__(backend, size)
        self._notes: list[Json] = []
        self._cut = 1

    async def shortened(self, history: list[Json]) -> list[Json]:
        if self.count([history[0], *self._notes, *history[self._cut :]]) > self.size.limit_tokens:
            cut, retain = len(history) - 1, retain_tokens(self.size)
            while self.count(history[cut:]) < retain or "tool_call_id" in history[cut]:
                cut -= 1
            if self.count(history[self._cut : cut]) > self.size.limit_tokens / 10:
                old = "".join(map(rendered, self._notes + history[self._cut : cut]))
                notes = await self.summarise(old + INSTRUCTION)
                self._notes, self._cut = [{"role": "user", "content": notes}], cut
        return [history[0], *self._notes, *history[self._cut :]]


class _Model(BaseChatModel):
    summarise: Any

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        raise NotImplementedError

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        notes = await self.summarise(messages[0].content)
        return ChatResult(generations=[ChatGeneration(message=AIMessage(notes))])


class LangChain(Uncompacted):
    """The real middleware. By default it keeps 20 messages, and summarises only what follows a
    user's message in the 4,000 tokens before them; if there is none, it writes no summary."""

    def __init__(self, backend: Scripted, size: Size) -> None:
        super().__init__(backend, size)
        share = size.limit_tokens / Size().limit_tokens
        self._middleware = SummarizationMiddleware(
            _Model(summarise=self.summarise),
            # An agent's state leaves out its system prompt.
            trigger=("tokens", size.limit_tokens - size.system_tokens),
            keep=("messages", math.ceil(20 * share / size.scale)),
            trim_tokens_to_summarize=round(4000 * share),
            token_counter=lambda messages: self.count(list(map(self._plain, messages))),
        )
        self._state: list[BaseMessage] = []
        self._originals: dict[str | None, Json] = {}

    async def shortened(self, history: list[Json]) -> list[Json]:
        for index in range(len(self._originals) + 1, len(history)):
            self._originals[str(index)] = history[index]
            self._state += convert_to_messages([history[index] | {"id": str(index)}])
        if update := await self._middleware.abefore_model({"messages": self._state}, None):
            self._state = update["messages"][1:]
        return [history[0], *map(self._plain, self._state)]

    def _plain(self, message: BaseMessage) -> Json:
        """Converting back would respell the arguments, and so cost LangChain its cache."""
        return self._originals.get(message.id, {"role": "user"}) | {"content": message.content}


class Toolwave(Uncompacted):
    """The proxy's own flights, compactor, ledger and store, without its sockets."""

    def __init__(self, backend: Scripted, size: Size, **more: object) -> None:
        super().__init__(backend, size)
        self._state = tempfile.TemporaryDirectory()
        settings = {"action": "compact", "hard_ceiling_tokens": size.limit_tokens}
        self._service = BudgetService(
            load_settings(settings | {"state_dir": self._state.name} | more)
        )
        route = self._service.routes.find("")
        self._shared = Backend(route, backend, self._service.of(), Pauses())
        self._accounts: list[asyncio.Task[None]] = []

    async def ask(self, history: list[Json]) -> float:
        flight = Flight(self._shared, CHAT, Sent(PATH, "", "", body(history)), CIMultiDict())
        self._accounts.append(asyncio.create_task(flight.account()))
        times_s = []
        async for data in (await flight.head).content.iter_any():
            times_s.append(self.backend.now_s())
            flight.note(data)
        flight.end()
        return times_s[0]

    async def close(self) -> None:
        await asyncio.gather(*self._accounts)
        await self._shared.pauses.close()
        await self._service.close()
        self._state.cleanup()


Rival = Callable[[Scripted, Size], Uncompacted]

OTHERS: dict[str, Rival] = {
    "no compaction": Uncompacted,
    "the usual way": Usual,
    "LangChain": LangChain,
}
OURS: dict[str, Rival] = {
    "toolwave": Toolwave,
    "with compact_early": partial(Toolwave, compact_early=True),
}
