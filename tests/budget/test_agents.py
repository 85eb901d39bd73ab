"""Real coding agents, through a real compacting proxy, against a scripted model."""

import asyncio
import itertools
import re

import pytest

from tests.budget.agent import words
from tests.budget.backend import prompt_of
from tests.budget.histories import assert_well_formed, history_of, holds
from tests.components.agents import Codex, OpenCode
from tests.scripted_model import ScriptedModel, results
from toolwave.budget.compaction.rewriting import SUMMARY_LABEL
from toolwave.budget.compaction.stubs import MARKER
from toolwave.budget.dialects.responses import Responses

pytestmark = pytest.mark.components

CEILING_TOKENS, STEPS = 16_000, 15
TASK, FOLLOW_UP = "Follow the trail from step-1.txt.", "Now save the sum."
SETUPS = {
    "opencode-chat": (OpenCode, {}),
    "opencode-messages": (OpenCode, {"provider": {"toolwave": {"npm": "@ai-sdk/anthropic"}}}),
    # The whole history outgrows this window, and Codex must not notice.
    "codex-responses": (Codex, {"model_context_window": 20_000}),
}


def lay_trail(folder, steps, tokens):
    """Each file adds to a sum and names the next."""
    for n in range(1, steps + 1):
        onward = f"step-{n + 1}.txt" if n < steps else "none"
        lines = "\n".join(words(20, n * 1000 + line) for line in range(tokens // 20))
        (folder / f"step-{n}.txt").write_text(f"{lines}\nADD {n * 101}\nNEXT {onward}\n")
    return sum(n * 101 for n in range(1, steps + 1))


def is_summary(seen):
    return b"about to be removed" in seen.body


def is_turn(seen):
    """Not a title, a summary or the warming that the proxy does if a slow machine pauses."""
    request = seen.json
    warms = 16 in (request.get("max_tokens"), request.get("max_output_tokens"))
    return b'"tools"' in seen.body and not (warms or is_summary(seen))


def is_rewritten(seen):
    return holds(seen.json, MARKER) or holds(seen.json, SUMMARY_LABEL)


def extends(seen, before):
    return prompt_of(seen.json).startswith(prompt_of(before.json))


def spoken(request):
    return {"messages": [m for m in history_of(request) if m.get("role") != "developer"]}


def follower(shell, chatter_tokens):
    """It has no memory but the request, so a step that compaction loses makes the sum wrong."""

    def decide(seen):
        added = sorted({int(n) for n in re.findall(rb"ADD (\d+)", seen.body)})
        if is_summary(seen):
            return "Notes: " + " ".join(f"ADD {n}" for n in added)
        if not is_turn(seen):
            return "A trail"
        latest = ["NEXT step-1.txt", *results(seen).values()][-1]
        if "SAVED" in latest:
            return "Saved."
        if holds(history_of(seen.json)[-1], FOLLOW_UP):
            return shell(f"echo {sum(added)} > sum.txt && echo SAVED")
        if (onward := re.search(r"NEXT (\S+)", latest)[1]) == "none":
            return f"The sum is {sum(added)}."
        return [f"On to {onward}. {words(chatter_tokens, onward)}", shell(f"cat {onward}")]

    return decide


@pytest.fixture
def proxy_for(start):
    def started(model, ceiling_tokens=CEILING_TOKENS):
        limits = ("--hard-ceiling-tokens", ceiling_tokens, "--retain-tokens", 1500)
        flags = ("--upstream", model.url, "--action", "compact", "--heartbeat-ms", 50, *limits)
        return start("proxy", *flags)

    return started


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    ("output_tokens", "chatter_tokens"), [(1200, 0), (100, 1100)], ids=["outputs", "chatter"]
)
async def test_an_agent_finishes_its_task_across_compactions(
    proxy_for, tmp_path, folder, setup, output_tokens, chatter_tokens
):
    (kind, config), total = SETUPS[setup], lay_trail(folder, STEPS, output_tokens)
    async with ScriptedModel(follower(kind.shell, chatter_tokens)) as model:
        # Long enough for the agent to meet heartbeats.
        model.hold = lambda seen: asyncio.sleep(0.2 if is_summary(seen) else 0)
        proxy = proxy_for(model)
        agent = kind(tmp_path / "home", folder, f"http://{proxy.address}", config)
        assert await agent.ask(TASK) == f"The sum is {total}."
        assert await agent.ask(FOLLOW_UP) == "Saved."
    assert (folder / "sum.txt").read_text() == f"{total}\n"

    turns = list(filter(is_turn, model.seen))
    assert len(turns) == STEPS + 3
    for seen in turns:
        assert_well_formed(spoken(seen.json))
        assert holds(seen.json, TASK)
        assert seen.tokens < 1.02 * CEILING_TOKENS  # The proxy goes by an estimate.
    changed = [is_rewritten(seen) for seen in turns]
    assert changed == sorted(changed)
    breaks = sum(not extends(after, before) for before, after in itertools.pairwise(turns))
    assert 2 <= breaks <= proxy.log.count(": compacted ") <= 3, proxy.log
    assert not re.search("failed|left out|refused|cannot|Traceback", proxy.log), proxy.log
    if chatter_tokens:
        assert holds(turns[-1].json, SUMMARY_LABEL)
    for index, seen in enumerate(model.seen):
        if is_summary(seen):
            assert extends(seen, list(filter(is_turn, model.seen[:index]))[-1])


async def test_tools_that_codex_declares_midway_outlive_a_summary(proxy_for, tmp_path, folder):
    total, follow = lay_trail(folder, 8, 100), follower(Codex.shell, 1100)
    async with ScriptedModel(lambda s: follow(s) if holds(s.json, TASK) else "Hi.") as model:
        url = f"http://{proxy_for(model, 20_000).address}"
        # For a model in its catalogue, it puts the tools and each change to them in the history.
        agent = Codex(tmp_path / "home", folder, url, {"model": "gpt-6-sol"})
        await agent.ask("Hello.")
        agent.config |= {"features": {"view_image": False}}
        assert await agent.ask(TASK) == f"The sum is {total}."

    def declared(seen):
        return [item for item in seen.json["input"] if item["type"] == "additional_tools"]

    turns = list(filter(is_turn, model.seen))
    assert holds(turns[-1].json, SUMMARY_LABEL)
    assert len(declared(turns[1])) == 2
    assert declared(turns[-1]) == declared(turns[1])
    assert Responses().conversation(turns[1].json).shape().size / 4 > 0.95 * turns[1].tokens


async def test_codex_shows_an_error_that_comes_after_a_heartbeat(proxy_for, tmp_path, folder):
    async with ScriptedModel(lambda seen: "Hi.") as model:
        model.hold, model.context_tokens = lambda seen: asyncio.sleep(0.5), 0
        once = {"model_providers": {"toolwave": {"stream_max_retries": 0}}}
        agent = Codex(tmp_path / "home", folder, f"http://{proxy_for(model).address}", once)
        with pytest.raises(AssertionError, match="exceeds the context size"):
            await agent.ask("Hello.")
