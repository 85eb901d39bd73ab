"""The real llama-server, through the real command and the real SDKs."""

import json
import re
from typing import Literal

import anthropic
import openai
import pytest

from tests.budget.agent import assistant, system, user
from tests.components.llama import Llama
from tests.processes import toolwave
from toolwave.client import Dispatcher, tool

pytestmark = [pytest.mark.components, pytest.mark.timeout(900)]

FACTS = " ".join(f"Berth {n} is {20 + 3 * n} metres long." for n in range(30))
WEATHER = "The wind came from the west, the sea was calm, and the crew unloaded grain until dusk."


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with Llama(tmp_path_factory.mktemp("llama"), context_tokens=2048) as llama:
        yield llama


def test_each_sdk_and_api_is_measured(llama, start):
    proxy = start("proxy", "--upstream", llama.url, "--hard-ceiling-tokens", 300)
    url, counts = f"http://{proxy.address}", []
    first = [user("How long is berth 2?")]
    second = [*first, assistant("26 metres."), user("And berth 3?")]
    third = [*second, assistant("29 metres."), user("And berth 4?")]
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="k") as llm,
        anthropic.Anthropic(base_url=url, api_key="another") as claude,
    ):
        ask = {"model": "smollm2", "max_tokens": 4}
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = llm.chat.completions.create(messages=[system(FACTS), *first], **ask, **options)
        counts.append(last.usage.prompt_tokens)
        whole = llm.chat.completions.create(messages=[system(FACTS), *second], **ask)
        counts.append(whole.usage.prompt_tokens)
        *_, last = llm.responses.create(
            model="smollm2",
            instructions=FACTS,
            input=[{"type": "message"} | each for each in third],
            max_output_tokens=4,
            stream=True,
        )
        counts.append(last.response.usage.input_tokens)
        dated = [system(f"It is 12:30. {FACTS}"), *third]
        counts.append(llm.chat.completions.create(messages=dated, **ask).usage.prompt_tokens)
        with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
            llm.chat.completions.create(messages=[user(FACTS * 10)], **ask, stream=True)
        assert llm.models.list().data[0].id == "smollm2"
        with claude.messages.stream(system=dated[0]["content"], messages=first, **ask) as stream:
            usage = stream.get_final_message().usage
    assert proxy.stop() == 0
    assert "> 300 tokens" in proxy.log

    report = json.loads(toolwave("budget", "report", "--json").stdout)
    anthropics, _overflow, openais = (session["turns"] for session in report["sessions"])
    assert [turn["measurement"]["input_tokens"] for turn in openais] == counts
    assert [turn["cache"] for turn in openais] == ["cold", "warm", "warm", "cold"]
    assert openais[3]["cause"] == "the system prompt changed at line 1, which holds a date or time"
    cold = openais[0]["measurement"]
    assert 0 < cold["prefill_ms"] <= cold["ttft_ms"] <= cold["total_ms"]
    measured = anthropics[0]["measurement"]
    assert measured["cached_tokens"] == usage.cache_read_input_tokens > 300
    assert measured["input_tokens"] == usage.input_tokens + usage.cache_read_input_tokens
    assert len(report["models"][0]["samples"]) == 5


def test_calibrate(llama):
    done = toolwave("budget", "calibrate", "--upstream", llama.url, "--max-tokens", 512, "--json")
    samples = json.loads(done.stdout)["samples"]
    assert len(samples) == 4
    assert all(each["cached_tokens"] < 10 < 250 < each["new_tokens"] < 600 for each in samples)


def test_a_session_that_would_overflow_runs_to_its_end(llama, start):
    limits = ("--hard-ceiling-tokens", 1500, "--retain-tokens", 150, "--summary-tokens", 90)
    proxy = start("proxy", "--upstream", llama.url, "--action", "compact", *limits)
    messages, counts, log_start = (
        [system("You keep a harbour's log. Answer briefly.")],
        [],
        len(llama.log),
    )
    with openai.OpenAI(base_url=f"http://{proxy.address}/v1", api_key="k", max_retries=0) as llm:
        for day in range(1, 41):
            messages.append(user(f"What happened on day {day}?"))
            reply = llm.chat.completions.create(
                model="smollm2", messages=messages, max_tokens=1, temperature=0
            )
            counts.append(reply.usage.prompt_tokens)
            # A model this small needs examples of how to answer, and writes too slowly.
            messages.append(
                assistant(f"On day {day} the ship Nora came to berth {day % 7}. {WEATHER}")
            )
    assert "with a summary" in proxy.log, proxy.log
    assert max(counts) <= 1500
    with (
        openai.OpenAI(base_url=f"{llama.url}/v1", api_key="k") as direct,
        pytest.raises(openai.BadRequestError, match="exceeds the available context"),
    ):
        direct.chat.completions.create(model="smollm2", messages=messages, max_tokens=1)

    log = llama.log[log_start:]
    read = [int(n) for n in re.findall(r"prompt eval time =.*?/ *(\d+) tokens", log)]
    written = [int(n) for n in re.findall(r"  eval time =.*?/ *(\d+) tokens", log)]
    held = [int(n) for n in re.findall(r"stop processing: n_tokens = (\d+)", log)]
    summary = next(n for n, count in enumerate(written) if count > 1)
    assert read[summary] <= 0.1 * (held[summary] - written[summary])


async def test_a_streamed_tool_call_runs_through_the_dispatcher(llama):
    @tool(read_only=True)
    async def get_weather(city: Literal["Paris", "Oslo"]) -> str:
        """Weather in one city"""
        return f"rain in {city}"

    async with (
        Dispatcher(tools=[get_weather]) as d,
        openai.AsyncOpenAI(base_url=f"{llama.url}/v1", api_key="k") as llm,
    ):
        messages = [user("Get the weather in Oslo.")]
        ask = {"model": "smollm2", "temperature": 0, "tools": d.tool_schemas()[:1]}
        stream = await llm.chat.completions.create(
            **ask, messages=messages, tool_choice="required", max_tokens=120, stream=True
        )
        messages += await d.run_turn(stream)
        assert messages[2]["content"] in ("rain in Oslo", "rain in Paris")
        assert await llm.chat.completions.create(**ask, messages=messages, max_tokens=1)
