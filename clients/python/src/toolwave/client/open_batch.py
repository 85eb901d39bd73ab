"""What the client keeps of a batch while it runs, which is enough to carry on over a new stream."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

import msgspec

from toolwave.client.calls import Approve, Context
from toolwave.client.replies import Reply
from toolwave.client.results import Progress
from toolwave.v1 import dispatcher_pb2 as pb
lazy from toolwave.client.stream import Stream

Place = tuple[int, int | None]
"""A call's `index` and `step`."""


class OpenBatch(msgspec.Struct, eq=False):
    host: object
    start: pb.StartBatch
    variables: contextvars.Context
    """The caller's context variables, which its tools see too."""
    value: Any
    approve: Approve | None
    on_progress: Callable[[Progress], object] | None
    room_bytes: int
    """How much more of its tools' results is kept."""
    known: dict[Place, Reply | Running | None] = {}
    """None stands for a result that was too large to keep."""
    reports: dict[int, pb.Progress] = {}
    fallback: pb.Fallback | None = None
    stream: Stream | None = None
    answer: asyncio.Future[pb.RunBatchResponse] | None = None
    """That of the attempt on `stream`."""


class Running(msgspec.Struct, eq=False):
    """A call or an approval that this process owes an answer for."""

    batch: OpenBatch
    stream: Stream | None
    """None while its batch is between two streams."""
    key: int
    place: Place | None
    task: asyncio.Task[None] | None = None
    context: Context[Any] | None = None
    in_thread: bool = False
    interrupted: bool = False
    dropped: asyncio.Event | None = None
    """Set when the dispatcher drops a question, which it also does on hearing of a denial."""
