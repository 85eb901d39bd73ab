"""Puts the Budget service on gRPC."""

import contextlib
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import Message

from toolwave.budget.service import BudgetService
from toolwave.common import logs
from toolwave.common.auth import Auth
from toolwave.common.quotas import quotas
from toolwave.common.serving import Context, as_status
from toolwave.common.settings import Settings
from toolwave.v1 import budget_pb2 as pb
from toolwave.v1 import budget_pb2_grpc
from toolwave.wire.errors import Reason, ToolwaveError


class BudgetServicer(budget_pb2_grpc.BudgetServicer):
    full_name = pb.DESCRIPTOR.services_by_name["Budget"].full_name

    def __init__(self, service: BudgetService, auth: Auth, settings: Settings) -> None:
        self._service, self._auth = service, auth
        self._delegates, self._quotas = settings.delegates, quotas(settings)

    def add_to(self, server: grpc.aio.Server) -> None:
        budget_pb2_grpc.add_BudgetServicer_to_server(self, server)

    async def drain(self) -> None:
        """Its RPCs are short, and the server's own grace covers them."""

    async def CheckBudget(
        self, request: pb.CheckBudgetRequest, context: Context
    ) -> pb.CheckBudgetResponse:
        async with self._serving(request, request.request, context):
            return await self._service.check_budget(request)

    async def RecordRequest(
        self, request: pb.RecordRequestRequest, context: Context
    ) -> pb.RecordRequestResponse:
        async with self._serving(request, request.request, context):
            logs.traceparent.set(request.traceparent or logs.traceparent.get())
            return await self._service.record_request(request)

    async def Compact(self, request: pb.CompactRequest, context: Context) -> pb.CompactResponse:
        async with self._serving(request, request.request, context):
            return await self._service.compact(request)

    async def GetReport(
        self, request: pb.GetReportRequest, context: Context
    ) -> pb.GetReportResponse:
        async with self._serving(request, request, context):
            return await self._service.get_report(request)

    @contextlib.asynccontextmanager
    async def _serving(
        self, request: Message, named: pb.ModelRequest | pb.GetReportRequest, context: Context
    ) -> AsyncIterator[None]:
        async with as_status(context):
            caller = self._auth.principal(context)
            named.principal = named.principal or caller
            if named.principal != caller and caller not in self._delegates:
                problem = f"{caller} may not ask for others; add it to the setting delegates"
                raise ToolwaveError(Reason.INVALID_REQUEST, problem)
            headers = dict(context.invocation_metadata() or ())
            logs.traceparent.set(str(headers.get("traceparent", "")))
            quota, size_bytes = self._quotas[named.principal], request.ByteSize()
            quota.take_batch(size_bytes)
            try:
                yield
            finally:
                quota.give_batch(size_bytes)
