"""Carries out the scheduler's commands, and tells it what came of them."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from toolwave.common.settings import Settings
from toolwave.dispatcher import answers, closing, endings
from toolwave.dispatcher.admission import problem_of
from toolwave.dispatcher.allowances import Allowances
from toolwave.dispatcher.batch import Batch, Call, scheduled
from toolwave.dispatcher.durations import Durations
from toolwave.dispatcher.observers import Observers
from toolwave.dispatcher.once import replay
from toolwave.dispatcher.output.keeper import Keeper
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import BatchScope, Outcome, Run, ToolFailure
from toolwave.scheduler import MAX_CALLS, Scheduler
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

Event = Literal["failed", "stopped", "lost", "approved", "cancel"]


class Runner:
    """Runs all the batches of one dispatcher, on one event loop.

    Whatever happens to a call is noted as an event, and `pump` crosses into the scheduler once
    for all the events so far. A call that its caller hosts costs no task here.
    """

    def __init__(
        self, settings: Settings, keeper: Keeper, observers: Observers, allowances: Allowances
    ) -> None:
        self._settings = settings
        self._keeper = keeper
        self._observers = observers
        self._allowances = allowances
        self._loop = asyncio.get_running_loop()
        self._scheduler, self._durations = Scheduler(), Durations()
        self._batches: dict[int, Batch] = {}
        self._succeeded: list[int] = []
        self._events: list[tuple[Event, int]] = []
        self._ended: dict[Call, Batch] = {}
        """Calls whose end needs work once the scheduler has had its say."""
        self._pump_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms = 0
        self._tasks: set[asyncio.Task[object]] = set()
        self._unanswered = 0
        self.idle = asyncio.Event()
        self.idle.set()

    def open(
        self,
        batch: Batch,
        on_end: Callable[[Batch], None],
        parent: tuple[Batch, Call] | None = None,
    ) -> None:
        batch.start_s, batch.on_end, batch.parent = time.monotonic(), on_end, parent
        now_ms = int(batch.start_s * 1000)
        batch.key = self._scheduler.open(now_ms, batch.config(self._settings.stop_grace_ms))
        self._batches[batch.key] = batch
        if batch.origin.session:
            batch.allowance = self._allowances.of((batch.origin.principal, batch.origin.session))
        self._unanswered += 1
        self.idle.clear()
        self._add(batch, batch.calls, now_ms)
        if expected_ms := self._durations.expected_ms(batch):
            self._scheduler.expect(now_ms, batch.key, expected_ms)
        if parent:
            parent[1].children = [*parent[1].children, batch]
            if parent[1].interrupted:
                self.cancel(batch)

    def feed(self, batch: Batch, chunks: pb.Chunks | None) -> None:
        """Take the next piece of a streamed turn. None ends it where it is."""
        if (feed := batch.feed) is None:
            return
        known, now_ms = len(batch.calls), int(time.monotonic() * 1000)
        try:
            if chunks is not None:
                feed.take(chunks)
            if chunks is None or not chunks.more:
                batch.feed = None
                for call in feed.end(cancelled=chunks is None):
                    if not call.started:
                        self._scheduler.reject(now_ms, batch.key + call.index)
        except Exception as error:
            batch.feed, batch.refusal = None, as_refusal(error)
            self.cancel(batch)
        self._add(batch, batch.calls[known:], now_ms)

    def find(self, key: int) -> tuple[Batch, Call] | None:
        """The call with this key, unless it has ended."""
        index = key % MAX_CALLS
        batch = self._batches.get(key - index)
        if batch is None or index >= len(batch.calls) or (call := batch.calls[index]).status:
            return None
        return batch, call

    def finish(self, batch: Batch, call: Call, outcome: Outcome, stopped: bool = False) -> None:
        endings.finished(batch, call, outcome)
        call.end_s = time.monotonic()
        if outcome.lost_host:
            endings.lost(call, outcome.lost_host)
        self._note_end(batch, call, stopped)

    def _note_end(self, batch: Batch, call: Call, stopped: bool) -> None:
        if call.status == pb.STATUS_OK:
            self._succeeded.append(batch.key + call.index)
        else:
            self._events.append(("stopped" if stopped else "failed", batch.key + call.index))
        if batch.origin.watch or not call.hosted or len(call.output) > batch.options.per_call_chars:
            self._ended[call] = batch

    def answer_approval(self, batch: Batch, call: Call, approved: bool, reason: str) -> None:
        call.asking = False
        self._events.append(("approved" if approved else "failed", batch.key + call.index))
        if not approved:
            endings.denied(call, reason)
            self._ended[call] = batch

    def cancel(self, batch: Batch) -> None:
        self._events.append(("cancel", batch.key))
        self.feed(batch, None)
        # Nested calls must not start in the moment before their parent's interrupt comes.
        for call in batch.calls:
            for child in call.children:
                self.cancel(child)

    def abandon(self, batch: Batch) -> None:
        """The batch's caller is gone, and with it the calls that it was running."""
        self.cancel(batch)
        for call in batch.calls:
            if call.started and not call.status:
                for child in call.children:
                    self.abandon(child)
                if call.hosted:
                    endings.lost(call)
                    call.end_s = time.monotonic()
                    self._events.append(("lost", batch.key + call.index))

    def pump_soon(self) -> None:
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self.pump)

    def pump(self) -> None:
        self._pump_due = False
        now_s = time.monotonic()
        succeeded, events, self._succeeded, self._events = self._succeeded, self._events, [], []
        starts, notices = self._scheduler.advance(int(now_s * 1000), succeeded, events)
        for key in starts:
            index = key % MAX_CALLS
            batch = self._batches[key - index]
            self._start(batch, batch.calls[index], now_s)
        done = []
        for notice, key, (why, cause) in notices or ():
            index = key % MAX_CALLS
            batch = self._batches[key - index]
            if notice == "done":
                done.append(batch)
            else:
                self._obey(batch, batch.calls[index], notice, why, cause, now_s)
        if self._ended:
            ended, self._ended = self._ended, {}
            for call, batch in ended.items():
                if batch.origin.caller and call.error[1] == "DENIED":
                    batch.origin.caller.interrupt(batch, call)
                if batch.origin.caller and (batch.origin.watch or not call.hosted):
                    batch.origin.caller.report(batch, call)
                closing.shelve(batch, call, self._keeper)
        for batch in done:
            self._close(batch, now_s)
        self._set_timer(now_s)

    def cancel_all(self) -> None:
        for batch in list(self._batches.values()):
            self.cancel(batch)
        self.pump()

    async def close(self) -> None:
        """Cancel every batch, and wait for all that they started."""
        self.cancel_all()
        await self.idle.wait()
        if self._tasks:  # Calls that were given up on.
            await asyncio.wait(self._tasks, timeout=self._settings.stop_grace_ms / 1000)
        if self._timer:
            self._timer.cancel()

    def _add(self, batch: Batch, calls: list[Call], now_ms: int) -> None:
        self._scheduler.add(now_ms, batch.key, *scheduled(calls), batch.feed is None)
        if batch.origin.watch and batch.origin.caller:
            for call in calls:
                batch.origin.caller.report(batch, call)

    def _completed(self, batch: Batch, call: Call, now_s: float) -> bool:
        complete, call.complete = call.complete, None
        try:
            if complete:
                complete()
        except Exception as error:
            call.problem = problem_of(call, error)
            self._scheduler.reject(int(now_s * 1000), batch.key + call.index)
            self.pump_soon()
        return call.problem is None

    def _start(self, batch: Batch, call: Call, now_s: float) -> None:
        if self._observers.any:
            call.waited_for, call.waited_on = self._scheduler.waited_for(batch.key + call.index)
        if batch.past and replay.recall(batch, call, now_s, ended=False):
            self._note_end(batch, call, False)
            self.pump_soon()
        elif call.complete and not self._completed(batch, call, now_s):
            return
        elif not (batch.journal and batch.journal.holds(batch, call)):
            self.launch(batch, call, now_s)

    def launch(self, batch: Batch, call: Call, now_s: float) -> None:
        call.started, call.start_s = True, now_s
        caller = batch.origin.caller
        if call.run is not None:
            if batch.scope is None:
                batch.scope = BatchScope(batch.origin.principal)
            spool = Spool()
            call.task = task = spawn(_guarded(call.run, spool, batch.scope), call.tool)
            self._tasks.add(task)
            task.add_done_callback(partial(self._task_ended, batch, call, spool))
        elif call.nested is not None:
            call.nested.past, call.nested.journal = batch.past, batch.journal
            self.open(call.nested, partial(self._steps_ended, batch, call), (batch, call))
            self.pump_soon()
        elif caller:
            caller.invoke(batch, call)
        if caller and batch.origin.watch:
            caller.report(batch, call)

    def _obey(
        self, batch: Batch, call: Call, notice: str, why: str, cause: int | None, now_s: float
    ) -> None:
        caller = batch.origin.caller
        if notice == "ask":
            if batch.past and batch.place(call) in batch.past:
                self._events.append(("approved", batch.key + call.index))
                self.pump_soon()
            elif caller and self._completed(batch, call, now_s):
                call.asking = True
                caller.ask(batch, call)
        elif notice == "interrupt":
            call.interrupted = True
            for child in call.children:
                self.cancel(child)
                self.pump_soon()
            if call.task is not None:
                call.task.cancel()
            elif not call.started:  # Its journal holds it.
                self._events.append(("stopped", batch.key + call.index))
                self.pump_soon()
            elif caller and call.hosted:
                caller.interrupt(batch, call)
        else:
            if call.asking and caller:
                caller.interrupt(batch, call)
            call.asking, call.end_s = False, now_s
            if not (batch.past and replay.recall(batch, call, now_s, ended=True)):
                endings.judged(batch, call, notice, why, cause)
            self._ended[call] = batch

    def _task_ended(
        self, batch: Batch, call: Call, spool: Spool, task: asyncio.Task[Outcome]
    ) -> None:
        self._tasks.discard(task)
        call.task = None
        outcome = Outcome(spool, ok=False) if task.cancelled() else task.result()
        if call.status or outcome.output is not spool:
            spool.close()
        if not call.status:
            self.finish(batch, call, outcome, stopped=task.cancelled())
            self.pump_soon()

    def _steps_ended(self, batch: Batch, call: Call, steps: Batch) -> None:
        if not call.status:
            stopped = any(step.status == pb.STATUS_CANCELLED for step in steps.calls)
            self.finish(batch, call, answers.as_outcome(steps), stopped)
            self.pump_soon()

    def _close(self, batch: Batch, now_s: float) -> None:
        del self._batches[batch.key]
        batch.end_s = now_s
        self._durations.learn(batch)
        if batch.streamed:
            for call in batch.calls:
                if call.problem and call.started:  # A read, which the turn's end then took back.
                    batch.keeping = [kept for kept in batch.keeping if kept[0] != [call]]
                    endings.judged(batch, call, "invalid", "", None)
        if closing.close_at_once(batch):
            self._answer(batch)
            return
        task = spawn(closing.close(batch, self._keeper), "closing")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._answer(batch))

    def _answer(self, batch: Batch) -> None:
        on_end, batch.on_end = batch.on_end, None
        parent = batch.parent[1] if batch.parent else None
        if parent:
            parent.children = [child for child in parent.children if child is not batch]
        if self._observers.any:
            self._observers.record(batch, None if parent is None or parent.status else parent)
        self._unanswered -= 1
        if not self._unanswered:
            self.idle.set()
        if on_end:
            on_end(batch)

    def _set_timer(self, now_s: float) -> None:
        """A timer that turns out early is harmless, so it is moved only to make it sooner."""
        wake_ms = self._scheduler.next_wake_ms()
        if wake_ms is not None and (self._timer is None or wake_ms < self._timer_ms):
            if self._timer:
                self._timer.cancel()
            self._timer_ms = wake_ms
            self._timer = self._loop.call_later((wake_ms + 1) / 1000 - now_s, self._timer_rang)

    def _timer_rang(self) -> None:
        self._timer = None
        self.pump()


def as_refusal(error: Exception) -> ToolwaveError:
    if isinstance(error, ToolwaveError):
        return error
    log.error("a batch broke the dispatcher", exc_info=error)
    return ToolwaveError(Reason.INTERNAL, "the dispatcher broke; its log has the cause")


async def _guarded(run: Run, spool: Spool, scope: BatchScope) -> Outcome:
    try:
        return await run(spool, scope)
    except ToolFailure as failure:
        return Outcome(f"Error: {failure}", ok=False, started=failure.started)
    except Exception as error:
        log.exception("a built-in tool broke")
        return Outcome(f"Error: the tool broke: {type(error).__name__}: {error}", ok=False)
