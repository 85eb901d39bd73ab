"""What the proxy learns from a conversation, and what it says."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from tests.budget.agent import assistant, system, user, words
from tests.budget.backend import chunk, prompt_of, sse
from tests.processes import refusal, toolwave
from toolwave.budget.routes import Routes
from toolwave.common.settings_sources import load_settings


def talk(turns, tokens=500):
    """A conversation whose every turn adds about so many tokens."""
    messages = [system("Be brief.\nToday is 2030-01-02."), user(words(tokens))]
    for n in range(1, turns):
        messages += [assistant("ok"), user(words(tokens, n))]
    return messages


def said(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


async def command(*arguments):
    return await asyncio.to_thread(toolwave, "budget", *arguments)


async def test_below_the_limits_nothing_is_logged(proxy, backend, caplog):
    agent = await proxy(hard_ceiling_tokens=9000, max_ttft_ms=60_000, max_cold_prefill_ms=9000)
    for turns in range(1, 9):
        await agent.send(*talk(turns))
    (session,) = (await agent.report()).sessions
    assert [turn.cache for turn in session.turns] == ["cold"] + ["warm"] * 7
    assert session.standing.context_tokens == backend.seen[-1].tokens
    assert [check.tripped for check in session.standing.checks] == [False] * 3
    assert said(caplog) == []


async def test_a_short_opener_does_not_set_the_tokens_per_byte(proxy, caplog, monkeypatch):
    monkeypatch.setattr("tests.budget.backend.prompt_of", lambda sent: "t" * 120 + prompt_of(sent))
    agent = await proxy(hard_ceiling_tokens=3000)
    await agent.send(user("Hello, can you help me?"))
    await agent.send(user("Hello, can you help me?"), assistant("ok"), user(words(2000)))
    assert said(caplog) == []


async def test_a_count_that_keeps_growing_was_not_truncated(proxy, monkeypatch):
    monkeypatch.setattr("tests.budget.backend.prompt_of", lambda sent: prompt_of(sent)[::3])
    agent = await proxy()
    for turns in (3, 4, 5):
        await agent.send(*talk(turns, 1000))
    assert [turn.cache == "truncated" for turn in await agent.turns()] == [True, False, False]


async def test_an_unsure_prediction_only_warns(proxy, backend, caplog):
    backend.prefill_ms = lambda cached, new: 600 + new / 10
    agent = await proxy(action="compact", max_cold_prefill_ms=30_000)
    await agent.send(user("Write a title for this chat, please"))
    await agent.send(*talk(12))
    assert len(backend.seen) == 2
    assert "the prediction is unsure" in said(caplog)[0]


async def test_half_an_emoji_is_still_measured(proxy, caplog):
    agent = await proxy()
    await agent.send(user("whole 😀, an escape \\ud83d, and half \ud83d"))
    assert (len(await agent.turns()), said(caplog)) == (1, [])


def test_routes_on_one_port_are_told_apart_by_their_paths():
    tables = {name: {"upstream": f"http://gpu:80/{name}/v1", "max_ttft_ms": 1} for name in "ab"}
    routes = Routes(load_settings({"routes": tables}))
    assert routes.find("http://gpu:80/a").name == "a"
    assert routes.find("http://gpu:80", "/b/v1/messages").name == "b"
    assert routes.find("http://gpu:80", "/ab/v1/messages").name == "gpu"


async def test_a_limit_trips_only_when_it_is_exceeded(proxy, backend, caplog):
    await (await proxy()).send(*talk(2))
    tokens = backend.seen[0].tokens
    await (await proxy(hard_ceiling_tokens=tokens)).send(*talk(2))
    assert said(caplog) == []
    assert b'"ok"' in await (await proxy(hard_ceiling_tokens=tokens - 1)).send(*talk(2))
    (line,) = said(caplog)
    assert f"ceiling {tokens:,} tokens > {tokens - 1:,} tokens" in line


async def test_the_predicted_check_sees_what_was_added_and_gives_the_cost(proxy, caplog):
    agent = await proxy(max_cold_prefill_ms=5000, retain_tokens=500)
    for turns in (1, 2, 3, 12):
        await agent.send(*talk(turns), headers={"X-Toolwave-Session": "a\\nb"})
    (line,) = said(caplog)
    assert line.startswith(f'route "{agent.route}" session "a\\\\nb": predicted ')
    assert float(line.split("predicted ")[1].split()[0]) == pytest.approx(6.05, rel=0.05)
    assert "> 5.00 s; compacting now to ~1," in line


async def test_the_observed_check_follows_one_context(proxy, backend, caplog):
    agent = await proxy(max_ttft_ms=300)
    backend.hold = lambda seen: asyncio.sleep(0.35)
    await agent.send(*talk(1))
    backend.hold = None
    await agent.send(user("another conversation"))
    assert said(caplog) == []
    await agent.send(*talk(2))
    (line,) = said(caplog)
    assert "observed" in line


TOOLS = [{"type": "function", "function": {"name": n, "description": words(300)}} for n in "ab"]


def dated(messages):
    return [system("Be brief.\nToday is 2030-01-03."), *messages[1:]]


def reworded(messages):
    return [*messages[:2], assistant("well"), *messages[3:]]


@pytest.mark.parametrize(
    ("change", "more", "cause"),
    [
        (dated, {}, "the system prompt changed at line 2, which holds a date or time"),
        (list, {"tools": TOOLS[:1]}, "the tool list changed at its end"),
        (list, {"tools": TOOLS[::-1]}, "the tool list changed in order"),
        (reworded, {}, "message 3 of 10 (the model's) changed"),
        (list, {"model": "other"}, "the model changed"),
        (list, {}, "nothing changed; the backend lost its cache"),
    ],
)
async def test_a_cold_turn_has_its_cause(proxy, backend, change, more, cause):
    agent = await proxy()
    await agent.send(*talk(4), tools=TOOLS)
    backend.cache = ""
    await agent.send(*change(talk(5)), **{"tools": TOOLS} | more)
    assert [(turn.cache, turn.cause) for turn in await agent.turns()] == [
        ("cold", "the first request of this conversation"),
        ("cold", cause),
    ]


async def test_a_conversation_is_known_by_its_texts_and_its_key(proxy, backend):
    def marked(message):
        part = {"type": "text", "text": message["content"], "cache_control": {"type": "ephemeral"}}
        return message | {"content": [part]}

    agent, ann = await proxy(), {"headers": {"x-api-key": "ann"}, "path": "/v1/messages"}
    for turns in range(1, 7):
        *earlier, latest = talk(turns)[1:]
        backend.cache = ""
        await agent.send(*earlier, marked(latest), **ann)
        await agent.send(*earlier, latest, assistant("ok"), user("Suggest a title."), **ann)
    (session,) = (await agent.report()).sessions
    assert {turn.cause for turn in session.turns[2::2]} == {
        "nothing changed; the backend lost its cache"
    }
    await agent.send(*talk(7)[1:], **ann | {"headers": {"x-api-key": "bob"}})
    await agent.send(*talk(2)[1:], assistant("ok"), user("Start again from here."), **ann)
    assert len((await agent.report()).sessions) == 3


async def test_f20_a_stream_without_tokens_is_no_sample(proxy, backend):
    usage = {"prompt_tokens": 510, "prompt_tokens_details": {"cached_tokens": 0}}
    backend.script = lambda seen: [
        sse(chunk({"role": "assistant"}), chunk(finish="stop", usage=usage))
    ]
    agent = await proxy()
    await agent.send(*talk(1))
    assert not (await agent.report()).models


async def test_f21_cache_hits_do_not_pass_for_cold_prefill(proxy, backend):
    agent = await proxy()

    async def predicted_ms():
        (model,) = (await agent.report()).models
        return model.a + model.b * 8000 + model.c * 8000 * 4000

    for _ in range(2):
        done = await command("calibrate", "--upstream", backend.url, "--max-tokens", 4096)
        assert done.returncode == 0, done.stderr
        assert await predicted_ms() == pytest.approx(8000, rel=0.1)
    probes = [seen for seen in backend.seen if seen.tokens]
    assert max(seen.cached for seen in probes) < 8
    for turns in range(20, 31):
        await agent.send(*talk(turns, 200))
        assert await predicted_ms() == pytest.approx(8000, rel=0.1)
    assert backend.seen[-1].cached > 0.95 * backend.seen[-1].tokens


async def test_f22_truncation_warns_and_is_no_sample(proxy, backend, caplog):
    timings = {"prompt_n": 2000, "cache_n": 0, "prompt_ms": 2000}
    backend.script = lambda seen: [sse(chunk({"content": "a"}, "stop", timings=timings))]
    agent = await proxy()
    await agent.send(*talk(1, 9000))
    report = await agent.report()
    assert "probably truncated" in said(caplog)[0]
    assert report.sessions[0].standing.context_tokens > 8000
    assert (report.sessions[0].turns[0].cache, list(report.models)) == ("truncated", [])


async def test_f22_missing_counts_are_estimated_and_explained(proxy, backend):
    agent = await proxy()
    usage = {"usage": {"prompt_tokens": 9000}}
    for more, advice in [({}, "include_usage"), (usage, "--enable-prompt-tokens-details")]:
        backend.script = lambda seen, more=more: [sse(chunk({"content": "a"}, "stop", **more))]
        await agent.send(*talk(1, 9000))
        report = await agent.report()
        assert report.sessions[0].standing.context_tokens == pytest.approx(9000, rel=0.15)
        assert advice in report.sessions[0].turns[-1].cause
        assert not report.models


async def test_the_report_from_another_process(proxy, backend, tmp_path):
    assert "Nothing has been measured" in (await command("report")).stdout
    agent = await proxy(hard_ceiling_tokens=1000, max_cold_prefill_ms=60_000)
    for turns in range(1, 6):
        await agent.send(*talk(turns), headers={"X-Toolwave-Session": "s1"})
    shown = (await command("report", "s1", "--plot", tmp_path / "plot.png")).stdout
    for words_shown in (
        "[TRIP] ceiling",
        "[ok]   predicted",
        "tokens/s",
        "cold: the first",
        "warm",
    ):
        assert words_shown in shown
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads((await command("report", "--json")).stdout)
    assert found["sessions"][0]["standing"]["context_tokens"] == backend.seen[-1].tokens
    assert len(found["models"][0]["samples"]) == 5
    assert "no session" in refusal(await command("report", "s2"))
    assert ".png" in refusal(await command("report", "--plot", tmp_path / "plot.xyz"))


async def test_calibrate_stops_at_the_context_size_and_explains_a_bad_backend(backend):
    backend.context_tokens = 3000
    done = await command("calibrate", "--upstream", f"{backend.url}/v1")
    assert "exceeds the context size" in done.stderr
    assert "from 8 samples" in done.stdout
    for reply, advice in [(200, "check --upstream"), (401, "TOOLWAVE_UPSTREAM_KEY")]:
        backend.script = lambda seen, reply=reply: web.Response(status=reply, text="<html>")
        assert advice in refusal(await command("calibrate", "--upstream", backend.url))


def test_predict_reads_a_csv(tmp_path):
    rows = [f"0,{n},{n + n * n / 10_000}" for n in (1000, 2000, 4000, 8000)]
    (tmp_path / "s.csv").write_text("\n".join(["cached_tokens,new_tokens,prefill_ms", *rows]))
    done = toolwave("budget", "predict", tmp_path / "s.csv", "--tokens", 20_000, "--json")
    found = json.loads(done.stdout)
    assert found["low_ms"] < found["cold_prefill_ms"] == pytest.approx(60_000, rel=0.05)
    assert found["high_ms"] > 60_000
    assert "absent.csv" in refusal(toolwave("budget", "predict", "absent.csv", "--tokens", 1))
