"""The Compact RPC's rules, on every API."""

import asyncio
import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.budget.agent import words
from tests.budget.backend import REPLIES, Seen, chunk, prompt_of, sse
from tests.budget.histories import (
    PATHS,
    SYSTEM,
    Answer,
    Round,
    assert_well_formed,
    document,
    history_of,
    holds,
    rounds,
)
from toolwave.budget import asking
from toolwave.budget.compaction.ahead import Pause, use_pause
from toolwave.budget.meter import replayed
from toolwave.budget.service import BudgetService
from toolwave.common.settings_sources import load_settings
from toolwave.v1 import budget_pb2 as pb

apis = pytest.mark.parametrize("api", PATHS)
_owners = itertools.count()


def stream(data, status=200):
    return pb.RawReply(
        status=status, content_type="text/event-stream", chunks=[pb.Chunk(data=data)]
    )


def saying(api, text):
    def answer(request):
        seen = Seen("", {}, b"", len(prompt_of(request)) // 4)
        return stream(REPLIES[PATHS[api].rpartition("/")[2]](text, seen, 1)[1])

    return answer


class Caller:
    """Plays the part of a client in any language."""

    def __init__(self, api, summariser=None, **limits):
        self.api, self.summariser = api, summariser or saying(api, "Work was done.")
        self.service = BudgetService(load_settings({"action": "compact"} | limits))
        self.owner, self.asked, self.notes = str(next(_owners)), [], []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.service.close()

    def _request(self, sent):
        body = json.dumps(sent).encode()
        return pb.ModelRequest(path=PATHS[self.api], body=body, credential_digest=self.owner)

    async def ask(self, sent):
        ask = asking.from_message(self._request(sent), self.service.routes)
        return await self.service.of().recall(ask)

    async def pause(self, sent, reply=None, meanwhile=None):
        """A long pause after the reply to `sent`. Return the requests that warmed the cache."""
        compactor, ask, warmed = self.service.of(), await self.ask(sent), []

        async def summarise(body):
            if meanwhile:
                await meanwhile()
            self.asked.append(json.loads(body))
            return self.summariser(self.asked[-1])

        async def warm(body):
            warmed.append(json.loads(body))

        answer = replayed(ask.dialect, reply or saying(self.api, "ok")(sent), keep=True)
        means = Pause(summarise, lambda: None, warm, lambda _: asyncio.sleep(0))
        await use_pause(compactor, ask, answer, means)
        return warmed

    async def send(self, sent, force=False):
        """Return the request as the backend would get it."""
        asked = self._request(sent)
        body = asked.body
        checked = await self.service.check_budget(pb.CheckBudgetRequest(request=asked))
        if not (checked.compact or force):
            return json.loads(checked.body or body)
        request = pb.CompactRequest(request=asked)
        while (step := await self.service.compact(request)).summary_request:
            self.asked.append(json.loads(step.summary_request))
            request.summary_replies.append(self.summariser(self.asked[-1]))
        self.notes += filter(None, [step.note])
        return json.loads(step.body or body)


def tokens(sent):
    return len(prompt_of(sent)) // 4


@apis
async def test_stubs_are_enough_where_outputs_are_the_bulk(api):
    script = ["Fix it.", *rounds(20)]
    script[3].results[0] += "\nsrc/a.py:3: NameError: name 'x' is not defined\n" + words(50)
    async with Caller(api, hard_ceiling_tokens=6000, retain_tokens=1000) as caller:
        sent = await caller.send(original := document(api, script))
    assert caller.asked == []
    assert caller.notes[0].startswith("compacted 1")
    assert tokens(sent) < 3600
    assert len(history_of(sent)) == len(history_of(original))
    assert holds(sent, "src/a.py:3: NameError: name 'x' is not defined")
    assert_well_formed(sent)


@apis
@pytest.mark.parametrize("said_tokens", [0, 150])
async def test_f24_no_cut_parts_a_call_from_its_result(api, said_tokens):
    three = [words(200, n) for n in range(3)]
    script = [
        "Go.",
        *(Round(three, words(said_tokens).strip(), "And this." * (n % 2)) for n in range(8)),
    ]
    compacted = 0
    for retain in range(0, 6500, 130):
        async with Caller(api, hard_ceiling_tokens=1500 + retain, retain_tokens=retain) as caller:
            sent = await caller.send(original := document(api, script))
        assert_well_formed(sent)
        compacted += sent != original
    assert compacted > 15


@apis
@pytest.mark.parametrize("bulk", ["system", "latest"])
async def test_f25_a_target_out_of_reach_warns_once(api, bulk):
    script = ["Go.", *rounds(3, 50, 50), *rounds(bulk == "latest", 5000)]
    sent = document(api, script, system=words(5000) if bulk == "system" else SYSTEM)
    async with Caller(api, hard_ceiling_tokens=4000) as caller:
        for _ in range(5):
            assert await caller.send(sent) == sent
    assert caller.asked == []
    (note,) = caller.notes
    assert ("first request take ~5," if bulk == "system" else "latest messages ~5,") in note


@apis
async def test_f26_a_summary_that_would_overflow_goes_in_parts(api):
    def summariser(request):
        if tokens(request) + 400 > 8000:
            return stream(b'{"error": {"message": "exceeds the available context size"}}', 400)
        return saying(api, f"Notes {len(caller.asked)}.")(request)

    script = ["Go.", *rounds(20, 100, 500), *rounds(1, 12_000, seed=50), *rounds(10, 100, 500, 60)]
    async with Caller(api, summariser, hard_ceiling_tokens=8000) as caller:
        sent = await caller.send(document(api, script))
    assert tokens(sent) < 5000
    assert holds(sent, f"Notes {len(caller.asked)}.")
    assert holds(caller.asked[-1], f"Notes {len(caller.asked) - 1}.")
    assert 3 < len(caller.asked) < 12
    assert_well_formed(sent)


@apis
async def test_a_huge_result_loses_only_what_lies_before_the_retained_part(api):
    huge = words(12_000) + "the end"
    script = ["Go.", Round([huge]), *rounds(1)]
    async with Caller(api, hard_ceiling_tokens=8000, retain_tokens=2000) as caller:
        sent = await caller.send(document(api, script))
    assert tokens(sent) < 3000
    assert holds(sent, huge[-1500 * 4 :])


CALL = {"index": 0, "id": "c", "function": {"name": "read", "arguments": "{}"}}
WORDY = ["Go.", *rounds(20, 10, 300)]


@pytest.mark.parametrize(
    ("reply", "why", "tries"),
    [
        (stream(b"oops", 500), "answered 500", 1),
        (pb.RawReply(), "no whole reply", 1),
        (stream(sse(chunk({"content": " \n"}, "stop"))), "empty", 1),
        (stream(sse(chunk({"reasoning_content": "hm"}, "stop"))), "empty", 1),
        (stream(sse(chunk({"content": "<think>hm</think>"}, "stop"))), "empty", 1),
        (stream(sse(chunk({"tool_calls": [CALL]}, "tool_calls"))), "called a tool", 2),
        (stream(sse(chunk({"content": "Half a"}))), "cut off", 1),
        (stream(sse(chunk({"content": "Half a"}, "length"))), "cut off", 1),
        (stream(sse(chunk({"content": "Half a"}), {"error": {"message": "x"}})), "an error", 1),
        (stream(sse(chunk({"content": words(7000)}, "stop"))), "longer", 1),
        (stream(b"<html>"), "format", 1),
    ],
)
async def test_f27_a_bad_summary_changes_nothing(reply, why, tries):
    async with Caller("chat", lambda _: reply, hard_ceiling_tokens=4000) as caller:
        for _ in range(5):
            assert await caller.send(document("chat", WORDY)) == document("chat", WORDY)
        (note,) = caller.notes
        assert note.startswith("compaction failed: ")
        assert note.endswith("; continuing")
        assert why in note
        assert len(caller.asked) == tries

        caller.summariser = saying("chat", "Fine.")
        assert holds(await caller.send(document("chat", [*WORDY, *rounds(4, 10, 300)])), "Fine.")


@apis
@pytest.mark.parametrize("side_question", [[], [Answer("Busy."), "Suggest a title."]])
async def test_f28_the_task_survives(api, side_question):
    latest = "now add a --dry flag; leave db.py alone"
    script = ["rename the module", Answer("Done."), "use tabs", Answer("OK."), latest]
    script += rounds(40, 10, 150)
    async with Caller(api, hard_ceiling_tokens=5000) as caller:
        await caller.send(document(api, script + side_question))
        sent = await caller.send(document(api, [*script, *rounds(1, seed=99)]))
    assert len(caller.asked) == 1
    assert holds(sent, SYSTEM)
    first, summary, last = (
        m for m in history_of(sent) if holds(m, "Work was") or m.get("content") in script
    )
    assert (first["content"], last["content"]) == (script[0], latest)
    assert (summary["role"], holds(summary, "[Background"), holds(summary, "use tabs")) == (
        "assistant",
        True,
        True,
    )
    after = history_of(sent)[history_of(sent).index(last) + 1 :]
    assert not [m for m in after if m.get("role") == "user" and not holds(m, "tool_result")]


@apis
@pytest.mark.parametrize("drop", [False, True])
async def test_f29_thinking_is_kept_exactly_or_dropped_whole(api, drop):
    original = document(api, ["Go.", *rounds(20, 10, 300, thinks=True)])
    async with Caller(api, hard_ceiling_tokens=5000, drop_thinking=drop) as caller:
        sent = await caller.send(original)
    last_round = 4 if api == "responses" else 2
    assert history_of(caller.asked[0])[:-1] == history_of(original)
    assert history_of(sent)[-last_round:] == history_of(original)[-last_round:]
    thinking = [m for m in history_of(sent) if holds(m, "hm") or m.get("type") == "reasoning"]
    assert all(message in history_of(original) for message in thinking)
    assert (len(thinking) == 1) == drop
    assert_well_formed(sent)


async def test_the_summarys_request_asks_for_free_text_and_keeps_the_prompt():
    more = {"tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 5000}}
    async with Caller("messages", hard_ceiling_tokens=4000) as caller:
        await caller.send(original := document("messages", WORDY, stop_sequences=["."], **more))
    (asked,) = caller.asked
    assert all(asked[key] == original[key] for key in ("system", "tools", "thinking"))
    assert asked["max_tokens"] > 5000
    assert not asked.keys() & {"tool_choice", "stop_sequences"}


async def test_the_cheaper_way_is_chosen_by_predicted_time():
    sent = document("chat", ["Go.", *rounds(60, 1000, 300)])
    for ms_per_output_token, summaries in [(100, 0), (0.1, 1)]:
        async with Caller("chat", hard_ceiling_tokens=60_000, retain_tokens=2000) as caller:
            sent["model"] = f"takes {ms_per_output_token}"
            for size in (1000, 4000, 16_000):
                total_ms = size + 100 * ms_per_output_token
                numbers = {"input_tokens": size, "cached_tokens": 0, "output_tokens": 100}
                measured = pb.Measurement(**numbers, ttft_ms=size, total_ms=total_ms)
                request = pb.RecordRequestRequest(
                    request={"model": sent["model"]}, measurement=measured
                )
                await caller.service.record_request(request)
            assert tokens(await caller.send(sent)) < 36_000
            report = await caller.service.get_report(pb.GetReportRequest())
        assert len(caller.asked) == summaries
        assert report.sessions[0].standing.context_tokens < 36_000


async def test_asking_again_adds_no_summary_to_stubs():
    sent = document("chat", ["Go.", *rounds(8, 300, 100)])
    async with Caller("chat", hard_ceiling_tokens=6000, retain_tokens=100) as caller:
        stubbed = await caller.send(sent, force=True)
        assert await caller.send(sent, force=True) == stubbed != sent
    assert caller.asked == []


async def test_a_stub_that_reaches_into_the_tail_keeps_a_whole_end():
    script = ["Go.", *rounds(1), Round([output := words(500)], remark="A remark.")]
    async with Caller("chat", hard_ceiling_tokens=500, retain_tokens=7) as caller:
        sent = await caller.send(document("chat", script))
    assert holds(sent, output[-80:])
    assert not holds(sent, output)


HALF_FULL = ["Go.", *rounds(12, 200, 250)]
TEN_THOUSAND = {"hard_ceiling_tokens": 10_000, "retain_tokens": 1000}


@apis
@pytest.mark.parametrize("early", [False, True])
async def test_a_users_pause_at_half_the_limit_spares_the_wait_for_a_summary(api, early):
    async with Caller(api, **TEN_THOUSAND, compact_early=early) as caller:
        for _ in range(2):
            assert await caller.send(sent := document(api, HALF_FULL)) == sent
            assert await caller.pause(sent) == []
        assert len(caller.asked) == 1
        full = [*HALF_FULL, Answer("ok"), "More.", *rounds(10, 200, 250, seed=50)]
        assert holds(await caller.send(document(api, full)), "Work was done.")
    assert len(caller.asked) == 1


@pytest.mark.parametrize(
    ("script", "reply"),
    [
        pytest.param(HALF_FULL[:9], None, id="under half"),
        pytest.param(["Go.", *rounds(6, 1000)], None, id="stubs free as much"),
        pytest.param(
            HALF_FULL, stream(sse(chunk({"tool_calls": [CALL]}, "tool_calls"))), id="a tool runs"
        ),
    ],
)
async def test_no_summary_is_written_early_for_little(script, reply):
    async with Caller("chat", **TEN_THOUSAND) as caller:
        await caller.pause(await caller.send(document("chat", script)), reply)
    assert caller.asked == []


@pytest.mark.parametrize(("more_tokens", "waits"), [(800, True), (4500, False)])
async def test_a_request_waits_only_for_a_summary_that_will_be_enough(more_tokens, waits):
    script, seen = ["Go.", *rounds(30, 10, 300)], []

    async def arrive():
        longer = document("chat", [*script, *rounds(1, 10, more_tokens, 50), *rounds(3, seed=60)])
        case = await caller.service.of().study(await caller.ask(longer))
        seen.append((case.summarises, case.needs_summary))

    async with Caller("chat", hard_ceiling_tokens=11_000, retain_tokens=900) as caller:
        await caller.pause(await caller.send(document("chat", script)), meanwhile=arrive)
    assert seen == [(True, waits)]


async def test_an_early_summary_that_fails_is_silent_and_not_repeated(caplog):
    async with Caller("chat", lambda _: stream(b"oops", 500), **TEN_THOUSAND) as caller:
        for more in (0, 3):
            script = [*HALF_FULL, *rounds(more, 200, 250, seed=50)]
            await caller.pause(await caller.send(document("chat", script)))
    assert len(caller.asked) == 1
    assert caplog.messages == []


async def test_history_that_is_elsewhere_only_warns():
    sent = document("responses", WORDY, previous_response_id="resp_1")
    async with Caller("responses", hard_ceiling_tokens=4000) as caller:
        assert [await caller.send(sent) for _ in range(3)] == [sent] * 3
    (note,) = caller.notes
    assert "only warns" in note


async def test_a_malformed_result_never_leaves(monkeypatch):
    target = "toolwave.budget.compaction.editors._Chat.stubbed"
    monkeypatch.setattr(
        target, lambda _, message, stubs: message | {"tool_call_id": "x", "content": "x"}
    )
    sent = document("chat", ["Go.", *rounds(20)])
    async with Caller("chat", hard_ceiling_tokens=6000) as caller:
        assert await caller.send(sent) == sent
    assert "would be malformed" in caller.notes[0]


sized = st.integers(0, 400)
parts = st.one_of(
    st.builds(
        Round,
        st.lists(sized.map(lambda n: words(2 * n, n)), min_size=1, max_size=3),
        sized.map(lambda n: words(n, n).strip()),
        st.sampled_from(["", "", "A remark."]),
        st.booleans(),
    ),
    sized.map(lambda n: [Answer(words(n + 1, n)), "request"]),
)


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    api=st.sampled_from(list(PATHS)),
    drawn=st.lists(parts, min_size=8, max_size=30),
    retain=st.integers(0, 4000),
    room=st.integers(500, 5000),
)
def test_any_conversation_keeps_its_task_and_its_tail(api, drawn, retain, room):
    script = ["the first request"]
    for n, part in enumerate(drawn):
        script += [part[0], f"request {n}!"] if isinstance(part, list) else [part]

    async def check(caller, script):
        original = document(api, script)
        sent = await caller.send(original, force=True)
        assert_well_formed(sent)
        assert {k: v for k, v in sent.items() if k not in ("messages", "input")} == {
            k: v for k, v in original.items() if k not in ("messages", "input")
        }
        opening = 2 if api == "chat" else 1
        assert history_of(sent)[:opening] == history_of(original)[:opening]
        latest = [p if isinstance(p, str) else getattr(p, "remark", "") for p in script]
        assert holds(sent, next(filter(None, reversed(latest))))
        # Text is three bytes or more to a token by any estimate, and JSON adds only to it.
        tail = prompt_of({"input": history_of(original)})[-3 * retain :] if retain else ""
        assert prompt_of({"input": history_of(sent)}).endswith(tail)
        asked = len(caller.asked)
        assert await caller.send(original, force=True) == sent
        assert len(caller.asked) == asked

    async def run():
        async with Caller(api, hard_ceiling_tokens=retain + room, retain_tokens=retain) as caller:
            for end in (len(script) // 2, len(script)):
                await check(caller, script[: end + isinstance(script[end - 1], Answer)])

    asyncio.run(run())
