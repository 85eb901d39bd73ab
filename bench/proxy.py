"""What the proxy adds to the time to the first token, beside LiteLLM's, and its memory."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import psutil

from bench.timing import header, ms, row
from tests.budget.agent import assistant, system, user, words
from tests.components import free_ports
from tests.processes import ROOT, Server

_PAUSE_S = 0.02
"""An agent is never back at once, so each request finds the processors idle."""


def body(exchanges: int, tokens_each: int, seed: int = 0) -> bytes:
    messages = [system(words(100)), user(f"Task {seed}")]
    for n in range(exchanges):
        messages += [assistant("Go on."), user(words(tokens_each, n))]
    return json.dumps({"model": "m", "stream": True, "messages": messages}).encode()


async def ttft_ms(http: aiohttp.ClientSession, url: str, data: bytes) -> float:
    headers = {"Content-Type": "application/json", "Authorization": "Bearer sk-bench"}
    start = time.perf_counter()
    async with http.post(f"{url}/v1/chat/completions", data=data, headers=headers) as reply:
        assert reply.status == 200, await reply.text()
        while b"TOKEN" not in await reply.content.readline():
            assert not reply.content.at_eof()
        took = time.perf_counter() - start
        await reply.read()
    return took * 1000


async def latency(http: aiohttp.ClientSession, urls: list[str]) -> None:
    header("request", "direct", "a bare relay adds", "toolwave adds", "LiteLLM adds", "ratio")
    for name, data, rounds in [("small", body(2, 50), 200), ("200,000 tokens", body(400, 500), 40)]:
        samples: list[list[float]] = [[] for _ in urls]
        for _ in range(rounds // 10):
            for url, times in zip(urls, samples, strict=True):
                for _ in range(10):
                    times.append(await ttft_ms(http, url, data))
                    await asyncio.sleep(_PAUSE_S)
                await asyncio.sleep(0.3)
        direct, *through = (statistics.median(times[10:]) for times in samples)
        bare, ours, theirs = (each - direct for each in through)
        row([name, *map(ms, (direct, bare, ours, theirs)), f"{theirs / ours:.0f}x"])


async def memory(http: aiohttp.ClientSession, url: str, pid: int) -> None:
    """200 conversations of 50 turns."""
    marks = (1000, 2000, 5000, 10_000)
    header("turns", *(f"{turns:,}" for turns in marks))
    sizes = []
    for turn in range(marks[-1]):
        await ttft_ms(http, url, body(turn % 50, 100, turn // 50))
        if turn + 1 in marks:
            sizes.append(f"{psutil.Process(pid).memory_info().rss / 2**20:.0f} MiB")
    row(["resident memory", *sizes])


@contextlib.contextmanager
def started(*command: str | Path, **env: str) -> Iterator[subprocess.Popen[bytes]]:
    quiet = subprocess.PIPE if not env else subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=os.environ | env) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def listening(module: str, *arguments: str) -> Iterator[str]:
    """The address of a server in bench/, which prints its port."""
    with started(sys.executable, "-m", f"bench.{module}", *arguments) as process:
        assert process.stdout
        yield f"127.0.0.1:{int(process.stdout.readline())}"


async def measure(folder: Path) -> None:
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession())
        direct = "http://" + stack.enter_context(listening("instant_backend"))
        bare = "http://" + stack.enter_context(listening("bare_proxy", direct))
        limit = ("--hard-ceiling-tokens", 10**6)
        ours = stack.enter_context(Server(folder, "proxy", "--upstream", direct, *limit))

        model = {"model": "openai/m", "api_base": f"{direct}/v1", "api_key": "none"}
        settings = {
            "model_list": [{"model_name": "m", "litellm_params": model}],
            "general_settings": {"master_key": "sk-bench"},
        }
        (folder / "litellm.yaml").write_text(json.dumps(settings))
        (port,) = free_ports(1)
        flags = ("--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", str(port))
        program = ROOT / ".components/litellm/bin/litellm"
        litellm = stack.enter_context(started(program, *flags, LITELLM_LOCAL_MODEL_COST_MAP="True"))
        theirs = f"http://127.0.0.1:{port}"
        while True:
            assert litellm.poll() is None, "LiteLLM did not start"
            with contextlib.suppress(aiohttp.ClientConnectionError):
                await ttft_ms(http, theirs, body(1, 1))
                break
            await asyncio.sleep(0.5)

        await latency(http, [direct, bare, f"http://{ours.address}", theirs])
        await memory(http, f"http://{ours.address}", ours.process.pid)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder)))
