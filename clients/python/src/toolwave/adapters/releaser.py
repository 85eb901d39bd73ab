"""A client that hands the dispatcher's invocations to their turn, and runs no tool itself."""

from collections.abc import Callable
from typing import Self

from toolwave.client import Dispatcher
from toolwave.client.hosting import Host
from toolwave.client.open_batch import OpenBatch
from toolwave.client.requests import RunOptions
from toolwave.client.stream import Stream
from toolwave.client.streams import Streams
from toolwave.v1 import dispatcher_pb2 as pb

OnInvocation = Callable[[Stream, OpenBatch, pb.Invocation], None]


class Releaser(Dispatcher):
    _reached = False

    async def __aenter__(self) -> Self:
        """Connects on first use, so that this never suspends."""
        self._streams = Streams(self._address, self._link, _Host(self._tools), self._listed)
        return self

    async def submit(self, turn: object, on_invocation: OnInvocation) -> None:
        """Returns when the batch has ended."""
        if not self._reached:  # A wrong address fails at once; only a lost server is awaited.
            await self._opened().live()
            self._reached = True
        options: RunOptions = {"context": on_invocation}
        await self._run(turn, None, None, options, answer_only=True)


class _Host(Host):
    def invoke(self, stream: Stream, batch: OpenBatch, call: pb.Invocation) -> None:
        batch.value(stream, batch, call)
