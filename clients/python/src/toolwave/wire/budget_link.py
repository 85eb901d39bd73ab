"""The way to a budget service, for the client and for the dispatcher."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.tls import Tls
lazy from toolwave.v1.budget_pb2_grpc import BudgetStub
lazy from toolwave.wire.channel import Channel

_DEADLINE_S = 5.0


class BudgetLink(Protocol):
    """The service itself has these methods too, so in process it is its own link."""

    async def check_budget(self, request: pb.CheckBudgetRequest) -> pb.CheckBudgetResponse: ...
    async def record_request(
        self, request: pb.RecordRequestRequest
    ) -> pb.RecordRequestResponse: ...
    async def compact(self, request: pb.CompactRequest) -> pb.CompactResponse: ...
    async def get_report(self, request: pb.GetReportRequest) -> pb.GetReportResponse: ...
    async def close(self) -> None: ...


class RemoteBudget:
    def __init__(
        self, address: str, token: str | None = None, tls: Tls | bool | None = None
    ) -> None:
        self._channel = Channel(address, token, "budget service", tls)
        self._stub = BudgetStub(self._channel.grpc)

    async def check_budget(self, request: pb.CheckBudgetRequest) -> pb.CheckBudgetResponse:
        return await self._call(self._stub.CheckBudget, request)

    async def record_request(self, request: pb.RecordRequestRequest) -> pb.RecordRequestResponse:
        return await self._call(self._stub.RecordRequest, request)

    async def compact(self, request: pb.CompactRequest) -> pb.CompactResponse:
        return await self._call(self._stub.Compact, request)

    async def get_report(self, request: pb.GetReportRequest) -> pb.GetReportResponse:
        return await self._call(self._stub.GetReport, request)

    async def close(self) -> None:
        await self._channel.grpc.close()

    async def _call[T](self, rpc: Callable[..., Awaitable[T]], request: object) -> T:
        with self._channel.explained():
            return await rpc(request, metadata=self._channel.metadata, timeout=_DEADLINE_S)
