"""The client's link to a dispatcher in its own process: the same messages, with no socket."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from toolwave.common.jsontext import brief
from toolwave.common.settings import Settings
from toolwave.common.settings_sources import load_settings
from toolwave.dispatcher import answers
from toolwave.dispatcher.batch import Origin
from toolwave.dispatcher.connection import Connection
from toolwave.dispatcher.intake import read_batch
from toolwave.dispatcher.service import DispatcherService
from toolwave.dispatcher.streaming import TurnFeed
from toolwave.local.budget import budget_link
from toolwave.scheduler import MAX_CALLS
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.outbox import Outbox


class LocalLink:
    def __init__(self, settings: Mapping[str, object], config: Path | None) -> None:
        loaded = load_settings(settings, config)
        self._service = DispatcherService(loaded, partial(budget_link, loaded))
        self._connections: list[Connection] = []

    async def open(self) -> None:
        await self._service.start()

    def connect(
        self,
        receive: Callable[[pb.ConnectResponse], None],
        ended: Callable[[ToolwaveError], None],
    ) -> Outbox[pb.ConnectRequest]:
        def to_server() -> None:
            try:
                for request in requests.take():
                    connection.receive(request)
            except ToolwaveError as error:
                ended(error)
            except Exception as error:
                ended(ToolwaveError(Reason.INTERNAL, f"the dispatcher broke: {error!r}"))
                raise

        def to_client() -> None:
            for response in connection.outbox.take():
                receive(response)

        soon = asyncio.get_running_loop().call_soon
        requests = Outbox(pb.ConnectRequest, lambda: soon(to_server))
        connection = Connection(self._service, lambda: soon(to_client), may_break=False)
        self._connections.append(connection)
        return requests

    async def plan_batch(self, request: pb.PlanBatchRequest) -> pb.PlanBatchResponse:
        return await self._service.plan_batch(request)

    async def read_output(self, request: pb.ReadOutputRequest) -> pb.ReadOutputResponse:
        return await self._service.read_output(request)

    async def close(self) -> None:
        for connection in self._connections:
            connection.close()
        await self._service.close()


def fallback_for(
    start: pb.StartBatch, hosted: Collection[str], offered: Collection[str]
) -> pb.Fallback:
    """What a server would send, so that a caller who has this code need not ask for it."""
    settings = Settings(max_steps=MAX_CALLS, turn_max_calls=MAX_CALLS, max_tasks=MAX_CALLS)
    request = start.batch
    batch = read_batch(request, settings, Origin())
    if request.HasField("stream"):
        feed = TurnFeed(batch, settings, lambda _: None)
        feed.take(request.stream)
        feed.end(cancelled=request.stream.more)
    for call in batch.calls:
        call.hosted = call.tool in hosted
        if call.tool not in offered:
            call.problem = call.problem or f"there is no tool {brief(call.tool)}"
    return answers.fallback_message(batch, start)
