from collections.abc import Sequence
from typing import Literal, Self, final

__all__ = ["MAX_CALLS", "Config", "Scheduler", "Traits", "plan"]

MAX_CALLS: int
"""The most calls in a batch. Every batch's key is a multiple of it."""

type _Cause = tuple[str, int | None]
"""A name, and the index of the call that it points to, if it points to one."""

@final
class Traits:
    """A call's declarations. With no reads and no writes, it is opaque.

    `cap` is a number that stands for the tool, and how many of its calls may run at once.
    """

    def __new__(
        cls,
        reads: Sequence[str],
        writes: Sequence[str],
        exclusive: bool = False,
        cap: tuple[int, int] | None = None,
        timeout_ms: int | None = None,
        *,
        invalid: bool = False,
        preapproved: bool = False,
    ) -> Self: ...

@final
class Config:
    """How one batch is run. Raises ValueError for an unknown order or policy."""

    def __new__(
        cls,
        order: Literal["inferred", "declared"],
        on_failure: Literal["protect", "stop", "cancel", "continue"],
        max_parallel: int,
        call_timeout_ms: int | None = None,
        total_timeout_ms: int | None = None,
        stop_grace_ms: int = 0,
        needs_approval: bool = False,
        session: str | None = None,
        parent: int | None = None,
    ) -> Self: ...

@final
class Scheduler:
    """All the batches of one dispatcher. A call's key is its batch's key plus its index."""

    def __new__(cls) -> Self: ...
    def open(self, now_ms: int, config: Config) -> int:
        """Return the key of a new batch."""

    def add(
        self,
        now_ms: int,
        batch: int,
        calls: list[Traits],
        after: list[list[int]] | None = None,
        seal: bool = True,
    ) -> None:
        """Append calls. Until the batch is sealed, only read-only calls start."""

    def expect(self, now_ms: int, batch: int, durations_ms: Sequence[int]) -> None:
        """Give slots to the longest paths first. Call it between the seal and `advance`."""

    def reject(self, now_ms: int, call: int) -> None:
        """A call has turned out to be invalid, before it reached its tool."""

    def advance(
        self,
        now_ms: int,
        succeeded: list[int],
        events: Sequence[tuple[Literal["failed", "stopped", "lost", "approved", "cancel"], int]]
        | None = None,
        /,
    ) -> tuple[list[int], list[tuple[str, int, _Cause]] | None]:
        """Hand over a group of events. Return the calls to start, and the other commands.

        Those are `ask`, `interrupt`, `done` (of a batch), and the verdicts, each of which ends a
        call and overrides what it reported itself:

        - `invalid`
        - `skipped`, for `after`, `conflict`, `unsettled` or `stopped`
        - `never_started`, `interrupted` or `abandoned`, for `call_timeout`, `batch_timeout`,
          `cancel` or `failure`
        """

    def next_wake_ms(self) -> int | None:
        """When to call `advance` again, if no event comes first."""

    def waited_for(self, call: int) -> _Cause:
        """`nothing`, `after`, `conflict`, `seal`, `approval`, `slot`, `cap` or `session`."""

    def is_idle(self) -> bool: ...

def plan(
    config: Config, calls: Sequence[Traits], after: Sequence[Sequence[int]]
) -> list[tuple[int | None, _Cause, str | None]]:
    """For each call: its wave, why it waits, and the resource that it waits for.

    A call that would not run has no wave, and its cause is its verdict's.
    """
