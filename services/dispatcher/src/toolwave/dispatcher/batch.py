"""A batch and its calls, from their arrival to their results."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol

import msgspec

from toolwave.common.formats.turn import ToolCall, Turn
from toolwave.common.principals import DEFAULT_PRINCIPAL, scoped
from toolwave.dispatcher.allowances import Allowance
from toolwave.dispatcher.options import Options
from toolwave.dispatcher.output.clip import Excerpt
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import Arguments, BatchScope, Effect, Image, Outcome, Run
from toolwave.scheduler import Config, Traits
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import ToolwaveError
lazy from toolwave.dispatcher.once.journal import Journal
lazy from toolwave.dispatcher.streaming import TurnFeed

Kind = Literal["turn", "run_tools", "run_parallel"]
Place = tuple[int, int]
"""A call's index and -1, or for a step inside a call, that call's index and its own."""
Past = pb.ToolResult | pb.CallResult | Literal["lost", "going on"]
"""What an earlier attempt at its batch did with a call."""

_NOUNS = {"turn": "call", "run_tools": "step", "run_parallel": "task"}
_TITLE_CHARS = 80


class Call(msgspec.Struct, eq=False):
    index: int
    id: str
    """The provider's call id, or the step's label."""
    tool: str
    arguments: Arguments
    arguments_json: str | None = None
    problem: str | None = None
    """Why it is invalid."""
    after: Sequence[int] = ()
    refers: bool = False
    """Its arguments have a `$from`."""
    referred_to: bool = False

    effect: Effect = Effect()
    traits: Traits | None = None
    timeout_ms: int | None = None
    hosted: bool = True
    """The caller runs it. Otherwise it has `run` or `nested` by the time it starts."""
    run: Run | None = None
    complete: Callable[[], None] | None = None
    """Fills in its `$from`s once its turn has come, or raises InvalidCall."""
    nested: Batch | None = None
    children: Sequence[Batch] = ()
    """The open batches that its tool started."""
    ended_children: Sequence[Batch] = ()
    """Kept only for their spans, which go under its own."""

    asking: bool = False
    started: bool = False
    interrupted: bool = False
    task: asyncio.Task[Outcome] | None = None
    start_s: float = 0.0
    end_s: float = 0.0
    waited_for: str = ""
    waited_on: int | None = None
    span: Any = None
    """Begun early if something outside must name it as its parent."""

    status: pb.Status.ValueType = pb.STATUS_UNSPECIFIED
    output: str | Spool | Excerpt = ""
    whole: str | None = None
    """All of its output, if a later step takes from it."""
    exit_code: int | None = None
    structured_json: str = ""
    images: Sequence[Image] = ()
    error: tuple[str, str] = ("", "")
    """The name and code of an error that the dispatcher wrote."""
    caused_by: int | None = None
    root_cause: int | None = None
    """The call that failed, at the far end of a chain of skips."""
    text: str = ""
    """The output as the model sees it, once the batch's allowance is shared out."""

    @classmethod
    def of(cls, index: int, call: ToolCall) -> Call:
        return cls(index, call.id, call.tool, call.arguments, call.arguments_json, call.problem)

    @property
    def ok(self) -> bool:
        return self.status == pb.STATUS_OK

    @property
    def duration_ms(self) -> int:
        return round((self.end_s - self.start_s) * 1000) if self.started else 0

    @property
    def title(self) -> str:
        """Its main argument on one line, for display."""
        if self.nested:
            return f"{len(self.nested.calls)} {self.nested.noun}s"
        texts = {name: value for name, value in self.arguments.items() if isinstance(value, str)}
        main = texts.get("command") or texts.get("file_path") or next(iter(texts.values()), "")
        return " ".join(main[: 4 * _TITLE_CHARS].split())[:_TITLE_CHARS]


class Caller(Protocol):
    """The far end of a Connect stream: it hosts tools, gives approvals and watches."""

    def invoke(self, batch: Batch, call: Call) -> None: ...
    def ask(self, batch: Batch, call: Call) -> None: ...
    def interrupt(self, batch: Batch, call: Call) -> None: ...
    def report(self, batch: Batch, call: Call) -> None: ...


class Origin(msgspec.Struct, frozen=True):
    """Who sent a batch. The steps of a `run_tools` call have their turn's origin."""

    principal: str = DEFAULT_PRINCIPAL
    session: str = ""
    folder: str = ""
    caller: Caller | None = None
    caller_key: int = 0
    needs_approval: bool = False
    watch: bool = False
    nested: bool = False
    """A running tool sent it."""
    traceparent: str = ""


class Batch(msgspec.Struct, eq=False):
    kind: Kind
    calls: list[Call]
    options: Options
    origin: Origin
    asked: pb.BatchOptions
    turn: Turn | None = None
    feed: TurnFeed | None = None
    """Set until a streamed turn has ended."""
    streamed: bool = False
    refusal: ToolwaveError | None = None
    """What was wrong with a streamed turn."""
    inner: bool = False
    """It runs for one call of another batch, and its caller knows only that batch."""

    outer_index: int | None = None
    """For the steps of a call of the caller's batch, that call's index."""
    past: dict[Place, Past] | None = None
    journal: Journal | None = None

    key: int = -1
    parent: tuple[Batch, Call] | None = None
    span: Any = None
    start_s: float = 0.0
    end_s: float = 0.0
    on_end: Callable[[Batch], None] | None = None
    allowance: Allowance | None = None
    scope: BatchScope | None = None
    keeping: list[tuple[list[Call], asyncio.Future[list[Excerpt]]]] = []
    """Calls whose outputs are on their way to the store."""
    held_chars: int = 0
    taken_chars: int = 0
    """What is kept whole for `$from`, and what has been filled in."""
    passed_bytes: int = 0
    """The size of the images and structured results so far."""

    @property
    def noun(self) -> str:
        return _NOUNS[self.kind]

    @property
    def via(self) -> str:
        return "nested" if self.origin.nested else "execute"

    @property
    def ok(self) -> bool:
        return {call.status for call in self.calls} <= {pb.STATUS_OK}

    def place(self, call: Call) -> Place | None:
        """None for an agent's call, which a later attempt would not make again."""
        if not self.inner:
            return call.index, -1
        return None if self.outer_index is None else (self.outer_index, call.index)

    def leaves(self) -> Iterator[tuple[Place, Batch, Call]]:
        """The calls and steps of a caller's batch that reach a tool."""
        for call in self.calls:
            if inner := call.nested:
                yield from (((call.index, step.index), inner, step) for step in inner.calls)
            else:
                yield (call.index, -1), self, call

    def since_start_ms(self, moment_s: float) -> int:
        return max(0, round((moment_s - self.start_s) * 1000))

    def config(self, stop_grace_ms: int) -> Config:
        options = self.options
        return Config(
            options.order,
            options.on_failure,
            options.max_parallel,
            options.asked_timeout_ms or options.default_timeout_ms,
            options.total_timeout_ms,
            stop_grace_ms,
            self.origin.needs_approval,
            scoped(self.origin.principal, self.origin.session) if self.origin.session else None,
            self.parent[0].key + self.parent[1].index if self.parent else None,
        )


def scheduled(calls: list[Call]) -> tuple[list[Traits], list[list[int]]]:
    """Calls in the scheduler's terms: each one's traits and `after`."""
    traits = [call.traits or Traits((), (), invalid=True) for call in calls]
    return traits, [[*call.after] for call in calls]
