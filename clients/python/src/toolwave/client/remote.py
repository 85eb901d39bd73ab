"""A link to a dispatcher over gRPC."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import grpc

from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.v1.dispatcher_pb2_grpc import DispatcherStub
from toolwave.wire.channel import Channel
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.outbox import Outbox
from toolwave.wire.tasks import spawn
from toolwave.wire.tls import Tls

_LAST_READS_S = 10
_FAREWELL_S = 0.5


class RemoteLink:
    def __init__(self, address: str, token: str | None, tls: Tls | bool | None) -> None:
        self._channel = Channel(address, token, "dispatcher", tls)
        self._stub = DispatcherStub(self._channel.grpc)
        self._metadata = self._channel.metadata
        self._tasks: list[asyncio.Task[None]] = []
        self._filled, self._closing = asyncio.Event(), False

    async def open(self) -> None:
        """gRPC connects on first use."""

    def connect(
        self,
        receive: Callable[[pb.ConnectResponse], None],
        ended: Callable[[ToolwaveError], None],
    ) -> Outbox[pb.ConnectRequest]:
        filled = self._filled
        outbox = Outbox(pb.ConnectRequest, filled.set)
        call: Any = self._stub.Connect(metadata=self._metadata)

        async def write() -> None:
            # The reader hears why the stream broke.
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                # A write to a stream that was refused would replace its status with INTERNAL.
                accepted = await call.initial_metadata()
                while accepted and await filled.wait():
                    if self._closing:
                        await call.done_writing()
                        return
                    filled.clear()
                    for message in outbox.take():
                        await call.write(message)

        async def read() -> None:
            why = ToolwaveError(Reason.UNAVAILABLE, "the dispatcher ended the stream")
            try:
                with self._channel.explained():
                    while (message := await call.read()) is not grpc.aio.EOF:
                        receive(message)
            except ToolwaveError as error:
                why = error
            finally:
                call.cancel()
                ended(why)

        self._tasks += [
            spawn(write(), "stream writer"),
            spawn(read(), "stream reader"),
        ]
        return outbox

    async def plan_batch(self, request: pb.PlanBatchRequest) -> pb.PlanBatchResponse:
        with self._channel.explained():
            return await self._stub.PlanBatch(request, metadata=self._metadata)

    async def read_output(self, request: pb.ReadOutputRequest) -> pb.ReadOutputResponse:
        with self._channel.explained():
            return await self._stub.ReadOutput(request, metadata=self._metadata)

    async def close(self) -> None:
        # gRPC finishes a cancelled call later, and prints a traceback if its loop has gone by then.
        self._closing = True
        self._filled.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_FAREWELL_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._channel.grpc.close(_LAST_READS_S)
