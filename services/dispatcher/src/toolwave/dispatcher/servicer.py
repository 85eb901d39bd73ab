"""Puts the Dispatcher service on gRPC."""

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial

import grpc

from toolwave.common.auth import Auth
from toolwave.common.serving import Context, as_status
from toolwave.dispatcher.connection import Connection
from toolwave.dispatcher.service import DispatcherService
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.v1 import dispatcher_pb2_grpc
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

_BACKLOG_BYTES = 2**22
_CHECK_EVERY_S = 1.0


class DispatcherServicer(dispatcher_pb2_grpc.DispatcherServicer):
    full_name = pb.DESCRIPTOR.services_by_name["Dispatcher"].full_name

    def __init__(self, service: DispatcherService, auth: Auth) -> None:
        self._service, self._auth = service, auth
        self._streams: set[_Stream] = set()

    def add_to(self, server: grpc.aio.Server) -> None:
        dispatcher_pb2_grpc.add_DispatcherServicer_to_server(self, server)

    async def drain(self) -> None:
        for stream in self._streams:
            stream.connection.go_away()
        await self._service.close(self._service.settings.drain_timeout_ms / 1000)
        for stream in self._streams:
            stream.end(ToolwaveError(Reason.UNAVAILABLE, "the server has shut down; connect again"))

    async def RunBatch(self, request: pb.RunBatchRequest, context: Context) -> pb.RunBatchResponse:
        if not request.batch.traceparent:
            headers = dict(context.invocation_metadata() or ())
            request.batch.traceparent = str(headers.get("traceparent", ""))
        async with as_status(context):
            return await self._service.run_batch(request, self._auth.principal(context))

    async def PlanBatch(
        self, request: pb.PlanBatchRequest, context: Context
    ) -> pb.PlanBatchResponse:
        async with as_status(context):
            return await self._service.plan_batch(request)

    async def ListTools(
        self, request: pb.ListToolsRequest, context: Context
    ) -> pb.ListToolsResponse:
        return self._service.listing(self._service.own_toolbox)

    async def ReadOutput(
        self, request: pb.ReadOutputRequest, context: Context
    ) -> pb.ReadOutputResponse:
        async with as_status(context):
            return await self._service.read_output(request, self._auth.principal(context))

    async def Connect(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        async with as_status(context):
            self._service.check_open()
            stream = _Stream(self._service, context, partial(self._auth.principal, context))
            self._streams.add(stream)
            try:
                await stream.serve()
            finally:
                self._streams.discard(stream)


class _Stream:
    """Carries one Connection's messages, and keeps a client that is slow from using up memory."""

    def __init__(
        self, service: DispatcherService, context: Context, principal: Callable[[], str]
    ) -> None:
        self._context, self._settings = context, service.settings
        self._principal, self._name = principal, principal()
        self._quota = service.quotas[self._name]
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._error: ToolwaveError | None = None
        self.connection = Connection(service, self._wake.set, self._name)

    def end(self, error: ToolwaveError) -> None:
        self._error = error
        self._wake.set()

    async def serve(self) -> None:
        self._quota.take_stream()
        age_s = self._settings.max_stream_age_ms / 1000 * random.uniform(0.8, 1)
        ageing = asyncio.get_running_loop().call_later(age_s, self.connection.go_away)
        reader = spawn(self._read(), "stream reader")
        reader.add_done_callback(lambda _: self._wake.set())
        try:
            await self._context.send_initial_metadata((("toolwave-stream", "open"),))
            while True:
                self._wake.clear()
                if self.connection.outbox.size_bytes:
                    await self._write()
                elif reader.done():
                    return reader.result()
                elif self._error:
                    raise self._error
                else:
                    await self._wake.wait()
        finally:
            self._quota.streams -= 1
            ageing.cancel()
            self.connection.close()
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _write(self) -> None:
        outbox = self.connection.outbox
        size_bytes, messages = outbox.size_bytes, outbox.take()
        self._drained.set()
        self._quota.size_bytes += size_bytes
        try:
            async with asyncio.timeout(self._settings.stall_timeout_ms / 1000):
                for message in messages:
                    await self._context.write(message)
        except TimeoutError:
            problem = "the client has stopped reading its stream; read it while sending"
            raise ToolwaveError(Reason.OVERLOADED, problem) from None
        finally:
            self._quota.size_bytes -= size_bytes

    def _check_token(self) -> None:
        """Open batches may finish after a revocation."""
        try:
            if self._principal() != self._name:
                raise ToolwaveError(Reason.UNAVAILABLE, "the token has changed hands; reconnect")
        except ToolwaveError as error:
            self.connection.refusal = error
            self.connection.go_away()

    async def _read(self) -> None:
        checked_s = time.monotonic()
        while (request := await self._context.read()) is not grpc.aio.EOF:
            if request.starts and time.monotonic() - checked_s > _CHECK_EVERY_S:
                checked_s = time.monotonic()
                self._check_token()
            self.connection.receive(request)
            while self.connection.outbox.size_bytes > _BACKLOG_BYTES:
                self._drained.clear()
                await self._drained.wait()
