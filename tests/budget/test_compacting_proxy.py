"""Compaction as an agent meets it: turn after turn, through the proxy or the Python client."""

import asyncio
import copy
import itertools
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.budget.agent import words
from tests.budget.histories import (
    PATHS,
    Answer,
    Round,
    assert_well_formed,
    document,
    history_of,
    holds,
    rounds,
)
from tests.shell.harness import until
from toolwave.client import BlockingBudget, Budget

COMPACT = {"action": "compact", "hard_ceiling_tokens": 4000}
LONG = ["Go.", *rounds(14, 10, 300)]
NOTES = "The private notes."


def is_summary(seen):
    return b"about to be removed" in seen.body


def summaries(backend):
    return [seen for seen in backend.seen if is_summary(seen)]


@pytest.fixture(autouse=True)
def summarises(backend):
    backend.say = lambda seen: NOTES if is_summary(seen) else "ok"


async def send(agent, backend, sent, api="chat", **headers):
    """Return the request as the backend got it."""
    async with agent.http.post(
        PATHS.get(api, api), data=json.dumps(sent), headers=headers
    ) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()
    await agent.settled()
    return backend.seen[-1].json


@pytest.mark.parametrize("api", PATHS)
async def test_f30_the_cache_survives(proxy, backend, api, caplog):
    agent, script = await proxy(**COMPACT), ["Go.", *rounds(40, 10, 300)]
    for turn in range(1, 11):
        await send(agent, backend, document(api, script[:turn]), api)
        assert backend.seen[-1].body == json.dumps(document(api, script[:turn])).encode()
    for turn in range(11, 41):
        assert_well_formed(await send(agent, backend, document(api, script[:turn]), api))
    assert 2 <= len(summaries(backend)) <= 5
    for before, seen in zip(backend.seen, backend.seen[1:], strict=False):
        if is_summary(seen):
            assert history_of(seen.json)[: len(history_of(before.json))] == history_of(before.json)
            assert seen.cached >= 0.9 * seen.tokens
        else:
            assert seen.tokens <= 4000
            assert is_summary(before) or seen.cached >= before.tokens - 1
    report = await agent.report()
    assert {t.cause for t in report.sessions[0].turns} == {
        "",
        "toolwave compacted the conversation",
    }
    assert len(report.models[0].samples) == 40
    assert (
        caplog.text.count(": compacted ") == caplog.text.count("> 4,000") == len(summaries(backend))
    )


async def test_the_rewrite_holds_whatever_the_agent_does(proxy, backend):
    script = ["Go.", *rounds(14, 150, 200)]
    compacted = history_of(
        await send(await proxy(**COMPACT), backend, document("messages", script), "messages")
    )
    agent = await proxy(**COMPACT)  # Another process, on the same state.

    async def head(sent, path="messages"):
        return history_of(await send(agent, backend, sent, path))[: len(compacted) - 1]

    more = document("messages", [*script, *rounds(1, seed=50)])
    marked, pruned = copy.deepcopy(more), copy.deepcopy(more)
    marked["messages"][4]["content"][0]["cache_control"] = {"type": "ephemeral"}
    for message in pruned["messages"][2:12:2]:
        message["content"][0]["content"] = "[cleared]"
    for sent in (
        more,
        marked,
        pruned,
        more | {"system": "Another prompt.", "tools": []},
        document("messages", [*script, Answer("Done."), "Suggest a title."]),
        document("messages", [*script, Round(["a fork"])]),
    ):
        assert await head(sent) == compacted[:-1]
    assert await head(more, "/v1/messages/count_tokens") == compacted[:-1]
    assert len(summaries(backend)) == 1

    rewound = document("messages", [*script[:5], Answer("Hm."), "Try it another way."])
    restarted = document("messages", ["The agent's own summary.", *script[-2:]])
    for sent in (rewound, restarted):
        assert await send(agent, backend, sent, "messages") == sent


async def test_a_pruned_output_keeps_its_stub(proxy, backend):
    agent, sent = await proxy(**COMPACT), document("chat", ["Go.", *rounds(10, 500)])
    compacted = await send(agent, backend, sent)
    sent["messages"][3]["content"] = "[cleared]"
    assert await send(agent, backend, sent) == compacted != sent


async def test_one_users_summary_never_reaches_another(proxy, backend):
    agent = await proxy(**COMPACT)
    assert holds(await send(agent, backend, document("chat", LONG), Authorization="ann"), NOTES)
    backend.say = lambda seen: "Other notes."
    same_words = [LONG[0], *(Round(each.results, words(300, 99)) for each in LONG[1:])]
    for script, headers in [
        (LONG, {"Authorization": "bob"}),
        (LONG, {}),
        (LONG, {"Authorization": "ann", "X-Toolwave-Session": "another"}),
        (same_words, {"Authorization": "ann"}),
    ]:
        count = len(backend.seen)
        await send(agent, backend, document("chat", script), **headers)
        assert not any(holds(seen.json, NOTES) for seen in backend.seen[count:])


async def test_one_slow_reply_causes_one_compaction(proxy, backend):
    agent = await proxy(action="compact", max_ttft_ms=300, retain_tokens=300)
    backend.hold = lambda seen: asyncio.sleep(0.35)
    for count in range(3):
        await send(agent, backend, document("chat", [*LONG, *rounds(count * 3, 10, 300, 50)]))
    assert [is_summary(seen) for seen in backend.seen] == [False, True, False, False]


async def test_a_summary_that_hangs_loses_nothing(proxy, backend, caplog):
    backend.script = lambda seen: [60] if is_summary(seen) else None
    agent = await proxy(**COMPACT, summary_timeout_ms=300, heartbeat_ms=50)
    async with agent.http.post(PATHS["chat"], json=document("chat", LONG)) as reply:
        body = await reply.read()
    assert body.index(b'"content":""') < body.index(b'"ok"')
    assert backend.seen[-1].json == document("chat", LONG)
    assert "compaction failed: no whole reply came in time; continuing" in caplog.text


async def test_a_kill_in_mid_compaction_loses_nothing(start, backend):
    flags = (
        "proxy",
        "--upstream",
        backend.url,
        "--action",
        "compact",
        "--hard-ceiling-tokens",
        4000,
    )
    backend.script = lambda seen: [60]
    first = start(*flags)
    async with aiohttp.ClientSession() as http:

        async def post(server):
            url = f"http://{server.address}{PATHS['chat']}"
            async with http.post(url, json=document("chat", LONG)) as reply:
                return await reply.read()

        lost = asyncio.create_task(post(first))
        await until(lambda: summaries(backend))
        first.process.kill()
        with pytest.raises(aiohttp.ClientError):
            await lost
        backend.script = None
        assert b'"ok"' in await post(start(*flags))
    assert backend.seen[1].body == backend.seen[0].body
    assert holds(backend.seen[2].json, NOTES)


async def test_a_backend_that_refuses_the_rewrite_gets_the_original(proxy, backend, caplog):
    backend.script = lambda seen: web.Response(status=400) if holds(seen.json, NOTES) else None
    agent = await proxy(**COMPACT)
    for _ in range(2):
        assert await send(agent, backend, document("chat", LONG)) == document("chat", LONG)
    assert caplog.text.count("refused the compacted request") == 1


NEARLY = LONG[:12]


@pytest.fixture
def no_settling(monkeypatch):
    monkeypatch.setattr("toolwave.budget.compaction.ahead._SETTLE_S", 0)
    monkeypatch.setattr("toolwave.budget.compaction.ahead._AWAY_S", 0)


@pytest.mark.usefixtures("no_settling")
@pytest.mark.parametrize("api", PATHS)
async def test_a_summary_is_written_in_a_pause_and_used_at_the_limit(proxy, backend, api):
    agent = await proxy(**COMPACT)
    await send(agent, backend, document(api, NEARLY), api)
    await agent.paused()
    (drafted,) = summaries(backend)
    assert drafted.cached > 0.9 * drafted.tokens
    assert holds(history_of(drafted.json)[-2], "ok")

    below = document(api, LONG[:13])
    assert await send(agent, backend, below, api) == below
    assert backend.seen[-1].cached >= backend.seen[0].tokens - 1
    assert holds(await send(agent, backend, document(api, LONG), api), NOTES)
    assert len(summaries(backend)) == 1


@pytest.mark.usefixtures("no_settling")
@pytest.mark.parametrize(("reply_tokens", "early"), [(700, False), (1, True)])
async def test_the_new_prefix_is_warmed(proxy, backend, reply_tokens, early):
    said = words(reply_tokens)
    backend.say = lambda seen: NOTES if is_summary(seen) else said
    backend.prefill_ms = lambda cached, new: new / 1000
    agent = await proxy(**COMPACT, compact_early=early)
    await send(agent, backend, document("chat", NEARLY))
    await agent.paused()
    assert len(backend.seen) == 3
    assert holds(
        await send(agent, backend, document("chat", [*NEARLY, Answer(said), "Next."])), NOTES
    )
    assert backend.seen[3].tokens - backend.seen[3].cached < 10


@pytest.mark.usefixtures("no_settling")
async def test_background_work_gives_way_unless_the_request_needs_it(proxy, backend):
    release = asyncio.Event()
    backend.hold = lambda seen: release.wait() if is_summary(seen) else asyncio.sleep(0)
    agent = await proxy(**COMPACT)
    await send(agent, backend, document("chat", NEARLY))
    await until(lambda: summaries(backend))
    async with agent.http.post(PATHS["chat"], json=document("chat", LONG[:13])) as reply:
        assert b'"ok"' in await reply.read()
    await until(lambda: summaries(backend)[0].hung_up and len(summaries(backend)) == 2)

    over = asyncio.create_task(send(agent, backend, document("chat", LONG)))
    await asyncio.sleep(0.2)
    release.set()
    assert holds(await over, NOTES)
    assert [seen.hung_up for seen in summaries(backend)] == [True, False]


@pytest.mark.parametrize("remote", [False, True])
async def test_the_python_client_compacts(start, backend, remote, caplog):
    flags = ("--action", "compact", "--hard-ceiling-tokens", 4000)
    where = {"address": start("serve", "budget", *flags).address} if remote else COMPACT
    sdk = {"base_url": f"{backend.url}/v1", "api_key": "k"}
    async with Budget(**where) as budget, openai.AsyncOpenAI(**sdk) as plain:
        llm, asked = budget.wrap(plain), document("responses", LONG, stream=False)
        assert (await llm.responses.create(**asked)).output_text == "ok"
        counted = await llm.responses.input_tokens.count(model="m", input=asked["input"])
    assert asked == document("responses", LONG, stream=False)
    assert counted.input_tokens < backend.seen[1].tokens < 2400
    assert ": compacted " in caplog.text or caplog.messages[-1].startswith("compacted ")

    def work():
        with BlockingBudget(**where) as budget, openai.OpenAI(**sdk | {"api_key": "2"}) as plain:
            for script in (LONG, [*LONG, *rounds(1, seed=50)]):
                assert list(budget.wrap(plain).chat.completions.create(**document("chat", script)))
                assert holds(backend.seen[-1].json, NOTES)
            backend.script = lambda seen: (
                web.Response(status=400) if holds(seen.json, NOTES) else None
            )
            assert list(budget.wrap(plain).chat.completions.create(**document("chat", LONG)))

    await asyncio.to_thread(work)
    assert len(summaries(backend)) == 2


@pytest.mark.parametrize("tokens", [600, 100], ids=["stubs", "summary"])
async def test_the_same_calls_with_other_outputs_get_no_ones_rewrite(proxy, backend, tokens):
    backend.say = lambda seen: "ALICE" if b"ALICE" in seen.body else "BOB"
    agent = await proxy(**COMPACT)
    for who in ("ALICE", "BOB"):
        script = [Round([f"{who} {words(tokens, n)}"]) for n in range(4800 // tokens)]
        got = await send(agent, backend, document("chat", ["Check my account.", *script]))
        assert backend.seen[-1].tokens < 4000
    assert not holds(got, "ALICE")


async def test_a_finished_request_does_not_come_back_unanswered(proxy, backend):
    script = ["Go.", Answer(words(3000)), "Drop the database.", Answer("Done."), words(1300, 1)]
    got = history_of(await send(await proxy(**COMPACT), backend, document("chat", script)))
    for history in (got, history_of(summaries(backend)[0].json)):
        roles = [message["role"] for message in history]
        assert ("user", "user") not in itertools.pairwise(roles)
    assert [m["role"] for m in got if "Drop the database." in json.dumps(m)] == ["assistant"]


@pytest.mark.parametrize("ahead", [False, True])
async def test_a_failed_summary_does_not_block_a_session_that_overflows(proxy, backend, ahead):
    agent, failing = await proxy(**COMPACT), [True]
    backend.context_tokens = 4600
    backend.script = lambda s: (
        web.Response(status=503) if is_summary(s) and failing and failing.pop() else None
    )
    script = ["Go.", *rounds(11 if ahead else 16, 10, 300)]
    async with agent.http.post(PATHS["chat"], json=document("chat", script)) as reply:
        assert reply.status == (200 if ahead else 400)
    await agent.paused()
    assert not failing
    got = await send(agent, backend, document("chat", ["Go.", *rounds(16, 10, 300)]))
    assert holds(got, "[Background")


@pytest.mark.parametrize("status", [400, 500])
async def test_a_rewrite_that_the_backend_refuses_is_withdrawn(proxy, backend, status):
    agent = await proxy(**COMPACT)
    backend.script = lambda seen: (
        web.Response(status=status) if b"[Background" in seen.body else None
    )
    await send(agent, backend, document("chat", LONG))
    await agent.settled()
    before = len(backend.seen)
    await send(agent, backend, document("chat", [*LONG, Answer("ok"), "More."]))
    assert len(backend.seen) == before + 1
