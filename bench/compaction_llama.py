"""A short session on the real llama-server, to check the order that the simulation gives."""

import asyncio
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import aiohttp
import psutil

from bench.compaction import compaction_s
from bench.compaction.backend import Reply, Scripted, ending, opening, rendered
from bench.compaction.replay import Played, play
from bench.compaction.rivals import OTHERS, OURS, PATH, Rival, tokens_of
from bench.compaction.workload import Session, Size, session
from bench.timing import header, row
from tests.components.llama import Llama
from toolwave.budget.conversation import Json

SIZE = Size(16, 1500, 150, 20, cache_losses=1, facts_of_a_kind=0, scale=0.2)
"""The summary has about the same share of the limit as in the long sessions. With smaller
messages, no output would be worth a stub."""
_LONGEST_PAUSE_S = 6


class Timed(Scripted):
    """llama-server reads each prompt and writes as many tokens as a summary has, but the words
    are the script's: a model this small can neither follow a session nor summarise one."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        super().__init__(SIZE.summary_tokens)
        self._http, self._fresh = http, True
        (self._server,) = (p for p in psutil.Process().children() if "llama" in p.name())

    def now_s(self) -> float:
        """The server has one thread, so this is the wait on a machine that does nothing else."""
        used = self._server.cpu_times()
        return used.user + used.system

    async def _answer(self, messages: list[Json], said: Json, lost: bool, reply: Reply) -> None:
        own = said is self.next_reply
        request = {"messages": messages, "stream": True, "ignore_eos": True}
        request["max_tokens"] = 1 if own else len(rendered(said)) // 4
        request["cache_prompt"], self._fresh = not (lost or self._fresh), False
        answering = asyncio.create_task(self._timings(request))
        while not (answering.done() or reply.closed):
            await asyncio.wait([answering], timeout=0.02)
        if answering.cancel():
            await asyncio.wait([answering])
            return
        timings = answering.result()
        if own:
            self.token_ratio = (timings["cache_n"] + timings["prompt_n"]) / tokens_of(messages)
        reply.chunks.put_nowait(opening(said))
        reply.chunks.put_nowait(ending(said, timings))

    async def _timings(self, request: Json) -> Json:
        async with self._http.post(PATH, json=request, raise_for_status=True) as response:
            lines = [line async for line in response.content if b'"timings"' in line]
        return json.loads(lines[-1].removeprefix(b"data: "))["timings"]


async def measure(url: str, each: Session, rival: Rival, idle: bool) -> Played:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as http:
        return await play(each, rival, Timed(http), idle)


def main() -> None:
    each = session(0, SIZE)
    for turn in each.turns:
        turn.pause_s = min(turn.pause_s / SIZE.scale, _LONGEST_PAUSE_S)
    runs = {name: (rival, False) for name, rival in OTHERS.items()}
    runs["toolwave, no idle time"] = (OURS["toolwave"], False)
    runs["toolwave, idle time"] = (OURS["toolwave"], True)
    header("llama-server", "total wait", "at a compaction", "compactions")
    with (
        # With the default cache, a CPU can take as long over 40 tokens as over 700; no GPU does.
        mock.patch.dict(os.environ, LLAMA_ARG_CACHE_TYPE_K="q8_0", LLAMA_ARG_CACHE_TYPE_V="q8_0"),
        tempfile.TemporaryDirectory() as folder,
        Llama(Path(folder)) as llama,
    ):
        for name, (rival, idle) in runs.items():
            run = asyncio.run(measure(llama.url, each, rival, idle))
            at_one = f"{compaction_s([run]):.1f} s" if run.compactions_s else ""
            row([name, f"{sum(run.waits_s):.1f} s", at_one, len(run.compactions_s)])
