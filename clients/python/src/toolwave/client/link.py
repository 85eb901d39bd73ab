"""The way to a dispatcher, in this process or over gRPC."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Protocol

from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.outbox import Outbox


class Link(Protocol):
    async def open(self) -> None: ...

    def connect(
        self,
        receive: Callable[[pb.ConnectResponse], None],
        ended: Callable[[ToolwaveError], None],
    ) -> Outbox[pb.ConnectRequest]:
        """Open a Connect stream. What is put in the outbox is sent on a later turn of the loop."""

    async def plan_batch(self, request: pb.PlanBatchRequest) -> pb.PlanBatchResponse: ...
    async def read_output(self, request: pb.ReadOutputRequest) -> pb.ReadOutputResponse: ...
    async def close(self) -> None: ...


def refuse_remote_settings(
    address: str | None, config: object, settings: Mapping[str, object]
) -> None:
    if address is not None and (settings or config):
        name = next(iter(settings), "config")
        problem = f"{name} is the server's to set; give it to `toolwave serve`"
        raise ToolwaveError(Reason.INVALID_SETTING, problem)


@functools.cache
def has_local() -> bool:
    return importlib.util.find_spec("toolwave.local") is not None


def require_local() -> None:
    if not has_local():
        problem = (
            "only the client is installed; give a server's address, or install all of toolwave"
        )
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
