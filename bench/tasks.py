"""Whole tasks, from the prompt to the end of the final answer, against a scripted model.

The model takes 3.0 s to its first token, and then writes 195 tokens a second. A token is four
characters of a call's name and JSON arguments, so `run_tools` pays for its longer text. The final
answer has 40 tokens. The clock skips idle time; the frameworks' and our own work counts in full.

Every set-up has the same three async tools, over files in memory. A read or write takes 1 ms. A
command sees the files as they are at its start, and writes at its end. To toolwave, `edit` and
`read` declare their file, and `bash` declares nothing. The model never errs, and writes:

- one call: a call in each reply.
- all calls: every call that it can already write, in one reply.
- waves: together only what is independent, which costs a round trip for each dependency.
- `run_tools`: all calls as steps with `after`, as the dispatch policy says.

A run is wrong if its results or files differ from those of one call at a time. The means cover the
first five tasks; the last two are where batching has nothing to gain. A model that joins commands
in one shell line, or writes a program, is not among the peers.
"""

import asyncio
import json
import logging
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pydantic_ai
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from bench.timing import header, row
from bench.virtual_clock import SkippingLoop
from tests.adapters import frameworks
from tests.budget.backend import chunk
from toolwave.client import Dispatcher, tool

FIRST_TOKEN_S, TOKENS_PER_S, CHARS_PER_TOKEN = 3.0, 195, 4
ANSWER = "x" * 40 * CHARS_PER_TOKEN
FILE_S = 0.001
RUNS = 5


class Step(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    after: tuple[int, ...] = ()


Turns = list[list[Step]]


def bash(command: str, *after: int) -> Step:
    return Step("bash", {"command": command}, after)


def read(path: str, *after: int) -> Step:
    return Step("read", {"path": path}, after)


def edit(path: str, old: str, new: str, *after: int) -> Step:
    return Step("edit", {"path": path, "old": old, "new": new}, after)


FILES = {
    "src/api.py": "TIMEOUT_S = 30\nRETRIES = 1\n",
    "src/cli.py": "VERBOSE = False\n",
    "src/store.py": "PATH = 'state.db'\n",
    "README.md": "A service.\n",
    "dist/index.js": "stale",
    "dist/manifest.json": "stale",
}
COMMAND_S = {"make": 2, "mypy": 2, "pytest": 2, "ruff": 1}

# A task is a list of phases. The model cannot write a phase until it has read the one before.
TASKS: dict[str, Turns] = {
    "3 commands of 2 s": [[bash("mypy src"), bash("pytest tests/api"), bash("pytest tests/cli")]],
    "4 of 1 s": [[bash(f"ruff check {folder}") for folder in ("src", "tests", "docs", "bench")]],
    "4 reads": [[read(path) for path in list(FILES)[:4]]],
    "build, then read": [
        [
            bash("make"),
            bash("ruff check src"),
            read("README.md"),
            read("dist/index.js", 0),
            read("dist/manifest.json", 0),
        ]
    ],
    "edits and tests": [
        [
            edit("src/api.py", "TIMEOUT_S = 30", "TIMEOUT_S = 60"),
            edit("src/api.py", "RETRIES = 1", "RETRIES = 3", 0),
            edit("src/cli.py", "VERBOSE = False", "VERBOSE = True"),
            bash("pytest tests/api", 1, 2),
            bash("pytest tests/cli", 1, 2),
        ]
    ],
    "one command": [[bash("pytest")]],
    "each call needs the last": [
        [read("src/cli.py")],
        [edit("src/cli.py", "VERBOSE = False", "VERBOSE = True")],
    ],
}
IN_MEANS = list(TASKS)[:5]


class Project:
    def __init__(self) -> None:
        self.files, self.results = dict(FILES), {}

    async def read(self, path: str) -> str:
        """Read a file."""
        text = self.results[path] = self.files[path]
        await asyncio.sleep(FILE_S)
        return text

    async def edit(self, path: str, old: str, new: str) -> str:
        """Replace text in a file."""
        text = self.files[path]
        await asyncio.sleep(FILE_S)
        self.files[path] = text.replace(old, new)
        return "edited"

    async def bash(self, command: str) -> str:
        """Run a command."""
        sources = "".join(text for path, text in self.files.items() if path.startswith("src/"))
        await asyncio.sleep(COMMAND_S[command.split()[0]])
        if command == "make":
            self.files["dist/index.js"] = self.files["dist/manifest.json"] = sources
        self.results[command] = sources
        return sources


def one_call(task: Turns) -> Turns:
    return [[step] for phase in task for step in phase]


def all_calls(task: Turns) -> Turns:
    return task


def waves(task: Turns) -> Turns:
    turns = []
    for phase in task:
        depths: list[int] = []
        for step in phase:
            depths.append(max((depths[earlier] + 1 for earlier in step.after), default=0))
        for wave in range(max(depths) + 1):
            turns.append([step for step, at in zip(phase, depths, strict=True) if at == wave])
    return turns


def run_tools(task: Turns) -> Turns:
    def wrapped(phase: list[Step]) -> Step:
        steps = [{key: value for key, value in step._asdict().items() if value} for step in phase]
        return Step("run_tools", {"steps": steps})

    return [phase if len(phase) == 1 else [wrapped(phase)] for phase in task]


class Model:
    def __init__(self, turns: Turns) -> None:
        self._turns = iter(turns)
        self.asked_s = 0.0
        """When its last request came."""

    async def stream(self) -> AsyncIterator[tuple[str, Step]]:
        """Each call as its last token is written, with an id. No call means the final answer."""
        self.asked_s = asyncio.get_running_loop().time()
        await asyncio.sleep(FIRST_TOKEN_S)
        steps = next(self._turns, [])
        for number, step in enumerate(steps):
            await writing(step.tool + json.dumps(step.arguments))
            yield f"c{id(steps)}_{number}", step
        if not steps:
            await writing(ANSWER)


async def writing(text: str) -> None:
    await asyncio.sleep(len(text) / CHARS_PER_TOKEN / TOKENS_PER_S)


async def in_langgraph(model: Model, project: Project, cap: int | None = None) -> None:
    class Scripted(frameworks.ChatModel):
        async def _agenerate(self, *_: Any, **__: Any) -> ChatResult:
            calls = [
                {"id": key, "name": step.tool, "args": step.arguments}
                async for key, step in model.stream()
            ]
            message = AIMessage("" if calls else ANSWER, tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

    agent = create_agent(Scripted(messages=iter(())), [project.read, project.edit, project.bash])
    await agent.ainvoke({"messages": ["go"]}, {"max_concurrency": cap})


async def in_pydantic_ai(model: Model, project: Project, alone: tuple[str, ...] = ()) -> None:
    async def scripted(*_: Any) -> ModelResponse:
        calls = [ToolCallPart(step.tool, step.arguments, key) async for key, step in model.stream()]
        return ModelResponse(calls or [TextPart(ANSWER)])

    tools = [
        pydantic_ai.Tool(getattr(project, name), sequential=name in alone)
        for name in ("read", "edit", "bash")
    ]
    await pydantic_ai.Agent(FunctionModel(scripted), tools=tools).run("go")


async def in_toolwave(model: Model, project: Project) -> None:
    async def chunks() -> AsyncIterator[dict[str, Any]]:
        index = 0
        async for key, step in model.stream():
            function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
            yield chunk({"tool_calls": [{"index": index, "id": key, "function": function}]})
            index += 1
        yield chunk(finish="tool_calls") if index else chunk({"content": ANSWER}, finish="stop")

    tools = [
        tool(project.read, reads="file:{path}"),
        tool(project.edit, writes="file:{path}"),
        project.bash,
    ]
    async with Dispatcher(tools=tools) as dispatcher:
        while (await dispatcher.run_turn(chunks()))[-1]["role"] != "assistant":
            pass


SetUp = tuple[Callable[[Turns], Turns], Callable[[Model, Project], Awaitable[None]]]

BASELINE = "one call a trip"
OURS = "toolwave, `run_tools`"
PEERS: dict[str, SetUp] = {
    BASELINE: (one_call, in_pydantic_ai),
    "LangGraph, all calls": (all_calls, in_langgraph),
    "LangGraph, all calls, `max_concurrency` 1": (all_calls, partial(in_langgraph, cap=1)),
    "LangGraph, waves": (waves, in_langgraph),
    "pydantic-ai, all calls": (all_calls, in_pydantic_ai),
    "pydantic-ai, all calls, `edit` sequential": (
        all_calls,
        partial(in_pydantic_ai, alone=("edit",)),
    ),
    "pydantic-ai, all calls, `edit` and `bash` sequential": (
        all_calls,
        partial(in_pydantic_ai, alone=("edit", "bash")),
    ),
    "pydantic-ai, waves": (waves, in_pydantic_ai),
}
SET_UPS = PEERS | {"toolwave, all calls, streamed": (all_calls, in_toolwave)}
SET_UPS[OURS] = (run_tools, in_toolwave)


@dataclass
class Figure:
    whole_s: float
    until_answer_s: float
    """Until the request for the final answer."""
    wrong: int

    def __str__(self) -> str:
        return f"{self.whole_s:.1f} s" + (f", **wrong {self.wrong}/{RUNS}**" if self.wrong else "")


async def figure(task: Turns, set_up: SetUp) -> Figure:
    right, loop = Project(), asyncio.get_running_loop()
    for (step,) in one_call(task):
        await getattr(right, step.tool)(**step.arguments)
    script, agent = set_up
    whole, until_answer, wrong = [], [], 0
    for _ in range(RUNS):
        model, project, start_s = Model(script(task)), Project(), loop.time()
        await agent(model, project)
        whole.append(loop.time() - start_s)
        until_answer.append(model.asked_s - start_s)
        wrong += vars(project) != vars(right)
    return Figure(statistics.median(whole), statistics.median(until_answer), wrong)


def floor(task: Turns) -> Figure:
    """A first token for each phase, its longest chain, and the answer. Calls cost no writing."""
    until_answer_s = 0.0
    for phase in task:
        ends_s: list[float] = []
        for step in phase:
            command = step.arguments.get("command")
            takes_s = COMMAND_S[command.split()[0]] if command else FILE_S
            ends_s.append(max((ends_s[earlier] for earlier in step.after), default=0) + takes_s)
        until_answer_s += FIRST_TOKEN_S + max(ends_s)
    answer_s = FIRST_TOKEN_S + len(ANSWER) / CHARS_PER_TOKEN / TOKENS_PER_S
    return Figure(until_answer_s + answer_s, until_answer_s, 0)


async def measure() -> None:
    header("set-up", *TASKS)
    table = {}
    for name, set_up in SET_UPS.items():
        table[name] = {title: await figure(task, set_up) for title, task in TASKS.items()}
        row([name, *table[name].values()])
    floors = {title: floor(task) for title, task in TASKS.items()}
    row(["floor", *floors.values()])

    def mean_s(figures: dict[str, Figure], measure: str = "whole_s") -> float:
        return statistics.geometric_mean(getattr(figures[title], measure) for title in IN_MEANS)

    always_right = [name for name in PEERS if not any(each.wrong for each in table[name].values())]
    best = min(always_right, key=lambda name: mean_s(table[name]))
    best_each_time = {
        title: min(
            (table[name][title] for name in PEERS if not table[name][title].wrong),
            key=lambda each: each.whole_s,
        )
        for title in TASKS
    }
    means = "geometric mean", "without the final answer", "at the floor"
    header(f"{OURS}, against", *TASKS, *means, "target")
    for name, theirs, target in [
        (BASELINE, table[BASELINE], "3x"),
        (f"the fastest peer that is always right: {best}", table[best], "2x"),
        ("the fastest right peer for each task", best_each_time, ""),
    ]:
        ratios = [theirs[title].whole_s / table[OURS][title].whole_s for title in TASKS]
        for measure in ("whole_s", "until_answer_s"):
            ratios.append(mean_s(theirs, measure) / mean_s(table[OURS], measure))
        ratios.append(mean_s(theirs) / mean_s(floors))
        row([name, *(f"{ratio:.2f}x" for ratio in ratios), target])


def main() -> None:
    logging.disable(logging.WARNING)  # That `bash` declares nothing is the point.
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(measure())
    logging.disable(logging.NOTSET)
