"""What the dispatcher knows about a tool, wherever it lives."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolwave.common.principals import DEFAULT_PRINCIPAL
from toolwave.dispatcher.output.spool import Spool
from toolwave.wire.image import Image as Image

Arguments = dict[str, Any]


class Effect(NamedTuple):
    """The resources that a call reads and writes. With neither, it is opaque."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    @property
    def read_only(self) -> bool:
        return bool(self.reads) and not self.writes

    @property
    def opaque(self) -> bool:
        return not (self.reads or self.writes)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool's traits, as data, so that nothing branches on its name."""

    name: str
    description: str
    schema: dict[str, Any]
    effect: Effect = field(default_factory=Effect)
    """Templates over the arguments, such as `file:{file_path}`."""
    exclusive: bool = False
    max_concurrent: int | None = None
    timeout_ms: int | None = None


@dataclass(slots=True)
class Outcome:
    """How a call ended, by its tool's own account."""

    output: str | Spool
    ok: bool = True
    exit_code: int | None = None
    """A process's own exit status. `exitCodeIsError: false` forgives a failure that has one."""
    started: bool = True
    """False if the tool refused at the last moment, having done nothing."""
    structured: bool = False
    """The output is the JSON text of a structured result."""
    images: Sequence[Image] = ()
    structured_json: str = ""
    """A structured result that comes beside another text."""
    lost_host: str = ""
    """Names the host, if that was lost and the outcome is unknown."""


class InvalidCall(Exception):
    """The call must not run. The message tells the model what to fix."""


class ToolFailure(Exception):
    """The call ran, or was about to, and failed. The message tells the model what to do next."""

    def __init__(self, message: str, *, started: bool = True) -> None:
        super().__init__(message)
        self.started = started


class BatchScope(AsyncExitStack):
    """Owns what outlives a call but not its batch. It is closed before the batch answers."""

    def __init__(self, principal: str = DEFAULT_PRINCIPAL) -> None:
        super().__init__()
        self.principal = principal
        self.state: dict[object, Any] = {}
        """What a tool shares between its calls. While it is empty, there is nothing to close."""


Run = Callable[[Spool, BatchScope], Awaitable[Outcome]]
"""Runs one call, in a task of its own, and returns its outcome or raises `ToolFailure`.

The dispatcher interrupts a call by cancelling that task, once. The end of the task confirms that
the call has stopped, so the task first ends or outwaits whatever it started. What it had written
to the spool is then shown in the result. The dispatcher closes the spool.
"""


class Prepared(NamedTuple):
    """A call whose arguments are good, ready for the scheduler."""

    effect: Effect
    """Concrete resources; a file is `file:` and its resolved, absolute path."""
    run: Run


class ServerTool(ABC):
    """A tool that runs in the dispatcher's process."""

    spec: ToolSpec

    @abstractmethod
    def prepare(self, arguments: Arguments) -> Prepared:
        """Work out a call's effect from arguments that passed the schema, or raise `InvalidCall`.

        This runs on the event loop for every call before any of the batch starts, and for plans.
        It must be quick and change nothing.
        """

    def time_limit_ms(self, arguments: Arguments) -> int | None:
        """What a call's own arguments ask for. The scheduler enforces it."""
        return None

    def foresee(self, arguments: Arguments) -> Effect | None:
        """The effect of a call whose arguments are not all known, if not its template's."""
        return None
