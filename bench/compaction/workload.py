"""Seeded coding sessions with facts planted in them, and the summariser that all rivals share."""

import json
import math
import random
import re
from dataclasses import dataclass
from typing import NamedTuple

from toolwave.budget.conversation import Json

FACTS = {
    "paths": re.compile(r"src/core/module_\d+\.py"),
    "constraints": re.compile(r"Never change setting_\d+\."),
    "errors": re.compile(r"AssertionError: case_\d+ is off by one"),
}
_WORDS = ["the", "for", "not", "and", "try", "set", "get", "new", "end", "key", "map", "run"]
"""Each is one token with its space, for the simulated backend and for a real one."""


class Size(NamedTuple):
    turns: int = 250
    limit_tokens: int = 60_000
    system_tokens: int = 6000
    summary_tokens: int = 640
    """The 480 words that toolwave asks for."""
    cache_losses: int = 3
    facts_of_a_kind: int = 12
    scale: float = 1.0
    """Of each message's length and each pause."""


class Tool(NamedTuple):
    """Medians of log-normal distributions."""

    name: str
    share: float
    argument_tokens: int
    output_tokens: int
    takes_s: float


TOOLS = [
    Tool("read", 0.40, 10, 1200, 0.05),
    Tool("grep", 0.20, 15, 300, 0.1),
    Tool("edit", 0.22, 300, 30, 0.05),
    Tool("test", 0.18, 15, 600, 8),
]
_ANSWER_SHARE = 0.1
_USER_TAKES_S = 45


@dataclass
class Turn:
    pause_s: float
    given: Json
    """The user's message or the tool's result that the request ends with."""
    reply: Json
    loses_cache: bool = False


class Session(NamedTuple):
    size: Size
    system: Json
    turns: list[Turn]


def text(rng: random.Random, tokens: int) -> str:
    words = rng.choices(_WORDS, k=tokens)
    return "\n".join(" ".join(words[start : start + 12]) for start in range(0, tokens, 12))


def session(seed: int, size: Size) -> Session:
    rng = random.Random(seed)

    def about(median: float) -> float:
        return min(rng.lognormvariate(0, 0.8), 8) * median * size.scale

    def some(median_tokens: int) -> str:
        return text(rng, math.ceil(about(median_tokens)))

    turns: list[Turn] = []
    places: dict[str, list[Json]] = {kind: [] for kind in FACTS}
    pause_s, given = 0.0, {"role": "user", "content": f"Task {seed}. {some(200)}"}
    for number in range(size.turns):
        if rng.random() < _ANSWER_SHARE:
            turns.append(Turn(pause_s, given, {"role": "assistant", "content": some(250)}))
            pause_s, given = about(_USER_TAKES_S), {"role": "user", "content": some(60)}
            places["constraints"].append(given)
            continue
        (tool,) = rng.choices(TOOLS, [each.share for each in TOOLS])
        function = {
            "name": tool.name,
            "arguments": json.dumps({"text": some(tool.argument_tokens)}),
        }
        call = {"id": f"call_{number}", "type": "function", "function": function}
        reply = {"role": "assistant", "content": some(50), "tool_calls": [call]}
        turns.append(Turn(pause_s, given, reply))
        pause_s = about(tool.takes_s)
        given = {"role": "tool", "tool_call_id": call["id"], "content": some(tool.output_tokens)}
        if tool.name == "test":
            places["errors"].append(given)
        elif tool.name != "read":  # A path is in what the model said, or only in what it found.
            places["paths"].append(given if tool.name == "grep" else reply)
    _plant(rng, places, given, size.facts_of_a_kind)
    for turn in rng.sample(turns[1:], size.cache_losses):
        turn.loses_cache = True
    return Session(size, {"role": "system", "content": text(rng, size.system_tokens)}, turns)


def _plant(rng: random.Random, places: dict[str, list[Json]], unsent: Json, count: int) -> None:
    """Each fact is said once, on any line of its message."""
    for kind, messages in places.items():
        sent = [message for message in messages if message is not unsent]
        for number, message in enumerate(rng.sample(sent, min(count, len(sent)))):
            lines = message["content"].split("\n")
            fact = FACTS[kind].pattern.replace(r"\d+", str(number)).replace("\\", "")
            lines.insert(rng.randint(0, len(lines)), fact)
            message["content"] = "\n".join(lines)


def facts_in(prompt: str) -> dict[str, list[str]]:
    return {kind: sorted(set(pattern.findall(prompt))) for kind, pattern in FACTS.items()}


def summary(prompt: str, tokens: int) -> str:
    """Every fact that it is shown and no other, padded to one length whoever asks."""
    notes = "".join(f"{fact}\n" for facts in facts_in(prompt).values() for fact in facts)
    return notes + text(random.Random(prompt[-2000:]), max(tokens - len(notes) // 4, 0))
