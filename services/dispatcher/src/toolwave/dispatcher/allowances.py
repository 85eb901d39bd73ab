"""Each session's output allowance, fetched from the budget service while its batch runs."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from toolwave.v1 import budget_pb2
from toolwave.wire.budget_link import BudgetLink
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

Session = tuple[str, str]
"""A principal, and its name for the session."""

_FRESH_S = 1.0
_UNLIMITED_FRESH_S = 30.0
"""Most sessions never get an allowance, and asking costs as much as a batch."""
_MAX_SESSIONS = 10_000


@dataclass(slots=True)
class Allowance:
    chars: int | None = None
    asked_s: float = 0.0
    asked: int = 0
    first_answer: asyncio.Task[None] | None = None
    """Set until the service has answered for this session, or failed to."""


class Allowances:
    def __init__(self, connect: Callable[[], BudgetLink]) -> None:
        """`connect` is called on the first batch that has a session."""
        self._connect = connect
        self._budget: BudgetLink | None = None
        self._known: OrderedDict[Session, Allowance] = OrderedDict()
        self._asking: dict[Session, asyncio.Task[None]] = {}
        self._down = False

    def of(self, session: Session) -> Allowance:
        """Never waits. The allowance is filled in, or brought up to date, in the background."""
        allowance = self._known.setdefault(session, Allowance())
        now_s = time.monotonic()
        fresh_s = (
            _FRESH_S if allowance.chars is not None or allowance.asked < 3 else _UNLIMITED_FRESH_S
        )
        if now_s - allowance.asked_s > fresh_s and session not in self._asking:
            task = spawn(self._ask(session, allowance), "allowance")
            self._asking[session] = task
            if not (allowance.asked_s or self._down):
                allowance.first_answer = task
            allowance.asked_s, allowance.asked = now_s, allowance.asked + 1
            self._known.move_to_end(session)
            if len(self._known) > _MAX_SESSIONS:
                self._known.popitem(last=False)
        return allowance

    @property
    def budget(self) -> BudgetLink:
        self._budget = self._budget or self._connect()
        return self._budget

    async def close(self) -> None:
        tasks = list(self._asking.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._budget:
            await self._budget.close()

    async def _ask(self, session: Session, allowance: Allowance) -> None:
        request = budget_pb2.CheckBudgetRequest()
        request.request.principal, request.request.session = session
        try:
            standing = (await self.budget.check_budget(request)).standing
            limited = standing.HasField("output_allowance_chars")
            allowance.chars, self._down = (
                standing.output_allowance_chars if limited else None,
                False,
            )
        except ToolwaveError as error:
            down = error.reason != Reason.SESSION_NOT_FOUND
            if down and not self._down:
                log.warning("going on with the last known output allowances: %s", error)
            self._down = down
        finally:
            allowance.first_answer = None
            del self._asking[session]
