"""The Dispatcher service, apart from any transport: protobuf messages in and out."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from toolwave.common.principals import DEFAULT_PRINCIPAL
from toolwave.common.quotas import quotas
from toolwave.common.settings import Settings
from toolwave.common.store import open_store, store_name
from toolwave.dispatcher import planning
from toolwave.dispatcher.admission import Admission
from toolwave.dispatcher.allowances import Allowances
from toolwave.dispatcher.batch import Batch, Origin
from toolwave.dispatcher.builtin.selection import select
from toolwave.dispatcher.intake import read_batch
from toolwave.dispatcher.job import Job
from toolwave.dispatcher.observers import Observers
from toolwave.dispatcher.once.registry import Registry
from toolwave.dispatcher.output.keeper import Keeper
from toolwave.dispatcher.own_tools import (
    NO_AGENT,
    SUBAGENT,
    ReadOutput,
    run_parallel_spec,
    run_tools_spec,
)
from toolwave.dispatcher.runner import Runner
from toolwave.dispatcher.streaming import TurnFeed
from toolwave.dispatcher.toolbox import Entry, Toolbox, exclusive_by_name, hosted_entries
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.budget_link import BudgetLink
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import REVISION
lazy from toolwave.dispatcher.agents.loop import Agents
lazy from toolwave.dispatcher.agents.model import Model
lazy from toolwave.dispatcher.mcp.mounts import Mounts


class DispatcherService:
    """Made, used and closed on one event loop. Its methods raise ToolwaveError to refuse."""

    def __init__(
        self, settings: Settings, budget: Callable[[], BudgetLink], *, serving: bool = False
    ) -> None:
        """`serving` is for other people's batches, whose shell may then read less."""
        self.settings = settings
        self.closing = self._draining = False
        self.quotas = quotas(settings)
        self.registry, self.store_name = Registry(settings), store_name(settings)
        self._tasks: set[asyncio.Task[None]] = set()
        self._keeper = Keeper(open_store(settings, "outputs"), settings.output_store_bytes)
        tools, self._withheld = select(settings, serving)
        self._built_in = [
            Entry(
                dataclasses.replace(t.spec, exclusive=exclusive_by_name(t.spec.name, settings)), t
            )
            for t in (*tools, ReadOutput(self._keeper))
        ]
        self._built_in.append(Entry(run_tools_spec(settings)))
        self._run_parallel = Entry(run_parallel_spec(settings))
        self._observers, self._allowances = Observers(settings, self.quotas), Allowances(budget)
        self.runner = Runner(settings, self._keeper, self._observers, self._allowances)
        self.tool_listeners: set[Callable[[], object]] = set()
        self._mounts: Mounts | None = None
        self._agents: Agents | None = None
        if settings.mcp_config:
            self._mounts = Mounts(settings, settings.mcp_config, self._tools_changed)
        if settings.agent_url or settings.agent_model:
            backend = Model(settings, lambda: self._allowances.budget)
            self._agents = Agents(backend, self.prepare, self.runner, self._observers)
        self.own_toolbox = self.toolbox()

    async def start(self) -> None:
        if self._mounts:
            await self._mounts.start()

    def toolbox(self, hosted: Sequence[Entry] = ()) -> Toolbox:
        entries, withheld, problems = [*hosted, *self._built_in], dict(self._withheld), []
        if self._agents or any(entry.spec.name == SUBAGENT for entry in hosted):
            entries.append(self._run_parallel)
        else:
            withheld["run_parallel"] = NO_AGENT
        if self._mounts:
            entries += self._mounts.entries
            withheld |= self._mounts.withheld
            problems = self._mounts.problems
        return Toolbox(entries, withheld, problems, self.settings.policy)

    def listing(self, toolbox: Toolbox) -> pb.ListToolsResponse:
        listing = toolbox.listing()
        listing.revision, listing.store = REVISION, self.store_name
        return listing

    def prepare(self, request: pb.Batch, toolbox: Toolbox, origin: Origin) -> Batch:
        if not origin.nested:
            self.check_open()
        batch = read_batch(request, self.settings, origin)
        agent_for = self._agents.run_for if self._agents else None
        admission = Admission(self.settings, toolbox, agent_for)
        admission.admit(batch, batch.calls)
        if request.HasField("stream"):
            feed = TurnFeed(batch, self.settings, partial(admission.admit, batch))
            if request.stream.more:
                batch.feed, batch.streamed = feed, True
            else:
                feed.take(request.stream)
                feed.end(cancelled=False)
        return batch

    def check_open(self) -> None:
        if self._draining:
            problem = "the server is shutting down, and ran nothing; send the batch to another"
            raise ToolwaveError(Reason.UNAVAILABLE, problem)

    def own(self, task: asyncio.Task[None]) -> None:
        """It may outlive its RPC, but not the service."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def run_batch(self, request: pb.RunBatchRequest, principal: str) -> pb.RunBatchResponse:
        batch, outcomes = _whole(request.batch), []
        origin = Origin(principal, batch.session, traceparent=batch.traceparent)
        ended = asyncio.Event()

        def deliver(outcome: pb.RunBatchResponse | ToolwaveError) -> None:
            outcomes.append(outcome)
            ended.set()

        job = Job(self, pb.StartBatch(batch=batch), origin, deliver)
        job.begin(self.own_toolbox)
        self.runner.pump()
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not batch.request_id:  # A cancel cannot be told from a broken connection.
                job.cancel()
                self.runner.pump()
            raise
        if isinstance(outcome := outcomes[0], ToolwaveError):
            raise outcome
        return outcome

    async def plan_batch(self, request: pb.PlanBatchRequest) -> pb.PlanBatchResponse:
        toolbox = self.toolbox(hosted_entries(request.tools, self.settings))
        origin = Origin(folder=request.folder)
        return planning.plan(self.prepare(_whole(request.batch), toolbox, origin))

    async def read_output(
        self, request: pb.ReadOutputRequest, principal: str = DEFAULT_PRINCIPAL
    ) -> pb.ReadOutputResponse:
        text, total = await self._keeper.read(
            principal, request.handle, request.offset, request.limit
        )
        return pb.ReadOutputResponse(text=text, total_chars=total)

    async def close(self, patience_s: float = 0) -> None:
        """Refuse new batches, give the open ones `patience_s` to end, and cancel the rest."""
        self._draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while self._tasks or not self.runner.idle.is_set():
                    await (asyncio.wait(self._tasks) if self._tasks else self.runner.idle.wait())
        self.closing = True
        self.runner.cancel_all()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self.runner.close()
        for part in (self._mounts, self._agents, self.registry, self._keeper, self._allowances):
            if part:
                await part.close()
        await self._observers.close()

    def _tools_changed(self) -> None:
        self.own_toolbox = self.toolbox()
        for listener in self.tool_listeners:
            listener()


def _whole(request: pb.Batch) -> pb.Batch:
    if request.stream.more:
        problem = "only Connect takes a turn in pieces; send the whole stream, without `more`"
        raise ToolwaveError(Reason.INVALID_REQUEST, problem)
    return request
