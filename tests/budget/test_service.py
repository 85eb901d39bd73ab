"""The service, the Python client, and the dispatcher's use of it."""

import asyncio
import gc
import signal

import anthropic
import openai
import pytest

from tests.budget.agent import user, words
from tests.dispatcher.turns import chat
from tests.processes import refusal, toolwave
from tests.shell.harness import until
from toolwave.client import BlockingBudget, Budget, Dispatcher, Reason, ToolwaveError, tool
from toolwave.common.settings_sources import load_settings
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.budget_link import RemoteBudget

ASKED = {"model": "m", "messages": [user(words(900))]}


@pytest.fixture(params=["in process", "remote"])
def where(request, start):
    if request.param == "remote":
        return {"address": start("serve", "budget", "--hard-ceiling-tokens", 100).address}
    return {"hard_ceiling_tokens": 100}


async def test_every_kind_of_async_call_is_measured(where, backend, caplog):
    async with (
        Budget(**where) as budget,
        openai.AsyncOpenAI(base_url=f"{backend.url}/v1", api_key="k") as plain,
        anthropic.AsyncAnthropic(base_url=backend.url, api_key="k") as other,
    ):
        llm, claude = budget.wrap(plain, session="s"), budget.wrap(other, session="s")
        assert (await llm.chat.completions.create(**ASKED)).choices[0].message.content == "ok"
        assert len([c async for c in await llm.chat.completions.create(**ASKED, stream=True)]) == 3
        async with llm.responses.stream(model="m", input=ASKED["messages"]) as stream:
            assert (await stream.get_final_response()).output_text == "ok"
        async with claude.messages.stream(**ASKED, max_tokens=9) as stream:
            assert await stream.get_final_text() == "ok"
        assert (await llm.models.list()).data[0].id == "m"
        (session,) = (await budget.report("s")).sessions

        del llm, claude, stream
        gc.collect()
        await plain.chat.completions.create(**ASKED)
    measured = [turn.measurement for turn in session.turns]
    assert [m.input_tokens for m in measured] == [seen.tokens for seen in backend.seen[:4]]
    assert [m.HasField("ttft_ms") for m in measured] == [False, True, True, True]
    assert caplog.text.count("> 100 tokens") == 4


async def test_the_blocking_client_measures_too(where, backend):
    def work():
        with (
            BlockingBudget(**where) as budget,
            openai.OpenAI(base_url=f"{backend.url}/v1", api_key="k") as plain,
            anthropic.Anthropic(base_url=backend.url, api_key="k") as other,
        ):
            assert len(list(budget.wrap(plain).chat.completions.create(**ASKED, stream=True))) == 3
            assert budget.wrap(other).messages.create(**ASKED, max_tokens=9).content[0].text == "ok"
            backend.context_tokens = 1
            with pytest.raises(openai.BadRequestError):
                budget.wrap(plain).chat.completions.create(**ASKED)
            with pytest.raises(TypeError, match="use Budget"):
                budget.wrap(openai.AsyncOpenAI(api_key="k"))
            return [turn.cause for each in budget.report().sessions for turn in each.turns]

    causes = await asyncio.to_thread(work)
    assert len(causes) == 3
    assert "it failed: 400" in causes


async def test_the_step_goes_on_when_the_service_is_down(start, backend, caplog):
    server = start("serve", "budget")
    server.stop()
    async with (
        Budget(server.address) as budget,
        openai.AsyncOpenAI(base_url=f"{backend.url}/v1", api_key="k") as plain,
    ):
        for _ in range(3):
            assert await budget.wrap(plain).chat.completions.create(**ASKED)
    assert caplog.text.count("going on unmeasured") == 1


def record(**numbers):
    asked = pb.ModelRequest(session="s", model="m")
    return pb.RecordRequestRequest(request=asked, measurement=pb.Measurement(**numbers))


async def teach(address):
    """A backend that takes 1 ms a token."""
    link = RemoteBudget(address)
    for tokens in (1000, 2000, 4000, 8000):
        await link.record_request(record(input_tokens=tokens, cached_tokens=0, ttft_ms=tokens))
    await link.close()


async def test_numbers_alone_will_do_and_survive_a_kill(start):
    server = start("serve", "budget")
    await teach(server.address)
    server.process.kill()
    link = RemoteBudget(start("serve", "--max-cold-prefill-ms", 9000).address)
    for tokens, tripped in [(8000, False), (10_000, True)]:
        asked = pb.ModelRequest(session="s", model="m", context_tokens=tokens)
        standing = (await link.check_budget(pb.CheckBudgetRequest(request=asked))).standing
        assert standing.cold_prefill.ms == pytest.approx(tokens, rel=0.02)
        assert standing.checks[0].tripped == tripped
    await link.close()


async def test_a_bad_sample_or_request_is_refused(start):
    link = RemoteBudget(start("serve", "budget").address)
    for request, words_said in [
        (record(input_tokens=5, cached_tokens=6), "more than input_tokens"),
        (record(ttft_ms=-1), "ttft_ms is -1"),
        (record(prefill_ms=float("nan")), "prefill_ms is nan"),
        (record(input_tokens=2**60), "input_tokens is"),
        (pb.RecordRequestRequest(), "nothing to record"),
    ]:
        with pytest.raises(ToolwaveError, match=words_said) as refused:
            await link.record_request(request)
        assert refused.value.reason == Reason.INVALID_REQUEST
    for asked, reason in [
        ({}, Reason.INVALID_REQUEST),
        ({"session": "none"}, Reason.SESSION_NOT_FOUND),
        ({"path": "/v1/embeddings", "body": b"{}"}, Reason.UNKNOWN_FORMAT),
        ({"path": "/v1/messages", "body": b"{"}, Reason.INVALID_JSON),
    ]:
        with pytest.raises(ToolwaveError) as refused:
            await link.check_budget(pb.CheckBudgetRequest(request=asked))
        assert refused.value.reason == reason
    assert not (await link.get_report(pb.GetReportRequest())).sessions
    await link.close()


@tool(read_only=True)
def dump() -> str:
    return "x" * 50_000


async def shown(d, session):
    return len((await d.run_turn(chat(("dump", {})), session=session))[1]["content"])


async def test_the_dispatcher_keeps_to_a_sessions_allowance(start, monkeypatch):
    monkeypatch.setattr("toolwave.dispatcher.closing._ALLOWANCE_PATIENCE_S", 30)
    budget = start("serve", "budget", "--max-turn-prefill-ms", 1000)
    await teach(budget.address)
    for link in ({"budget_address": budget.address}, {}):
        async with Dispatcher(tools=[dump], **link) as d:
            assert await shown(d, "s") == pytest.approx(1000 / 0.27, rel=0.05)
            assert await shown(d, "another") == 50_000


async def test_the_dispatcher_carries_on_without_the_service(start):
    budget = start("serve", "budget", "--max-turn-prefill-ms", 1000)
    await teach(budget.address)
    server = start("serve", "dispatcher", "--budget-address", budget.address)
    async with Dispatcher(server.address, tools=[dump]) as d:
        while await shown(d, "s") == 50_000:
            await asyncio.sleep(0.05)
        budget.process.send_signal(signal.SIGSTOP)
        assert await asyncio.wait_for(shown(d, "new"), 4) == 50_000
        budget.process.kill()
        await until(lambda: "last known output allowances" in server.log)
        assert await shown(d, "s") < 5000


@pytest.mark.parametrize(
    ("text", "words_said"),
    [
        ("[routes.gpu]\naction = 'warn'", "the route 'gpu' in .* has no check"),
        ("[routes.gpu]\nmax_ttft_ms = -1", "max_ttft_ms of the route 'gpu' .* cannot be -1"),
        ("[routes.gpu]\nmax_tft_ms = 1", "did you mean max_ttft_ms"),
        ("[routes.gpu]\nmax_steps = 1", "not a route's setting"),
        ("[routes]\nmax_ttft_ms = 1", r"write \[routes.NAME\]"),
    ],
)
def test_a_bad_route_names_the_fault(tmp_path, text, words_said):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ToolwaveError, match=words_said):
        load_settings({}, tmp_path / "c.toml")


def test_compact_needs_a_check():
    assert "has no check" in refusal(toolwave("serve", "--action", "compact"))


async def test_a_route_is_found_by_its_backend(backend, tmp_path):
    (tmp_path / "c.toml").write_text(
        f"hard_ceiling_tokens = 1\nmax_ttft_ms = 1\n[routes.gpu]\nupstream = '{backend.url}/v1'\n"
        "hard_ceiling_tokens = 2\nmax_cold_prefill_ms = 2"
    )
    async with (
        Budget(config=tmp_path / "c.toml", max_cold_prefill_ms=3) as budget,
        openai.AsyncOpenAI(base_url=f"{backend.url}/v1", api_key="k") as llm,
    ):
        await budget.wrap(llm).chat.completions.create(**ASKED)
        standing = (await budget.report()).sessions[0].standing
    assert (standing.route, [check.limit for check in standing.checks]) == ("gpu", [2, 1, 3])
