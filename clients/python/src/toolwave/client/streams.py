"""The stream that new batches go on. It is replaced when it breaks or is told to move."""

import asyncio
from collections.abc import Callable

from toolwave.client.hosting import Host
from toolwave.client.link import Link
from toolwave.client.stream import Stream
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.limits import REVISION
from toolwave.wire.tasks import spawn

_CONNECT_TIMEOUT_S = 10


class Streams:
    def __init__(
        self,
        address: str | None,
        new_link: Callable[[], Link],
        host: Host,
        on_listing: Callable[[pb.ListToolsResponse], None],
    ) -> None:
        self.address, self.host = address, host
        self.closed = False
        self.offered: set[str] = set()
        """Every tool that any server has listed."""
        self._new_link, self._on_listing = new_link, on_listing
        self._latest: Stream | None = None
        self._open: set[Stream] = set()
        self._connecting: asyncio.Task[Stream] | None = None

    @property
    def ready(self) -> Stream | None:
        stream = self._latest
        return None if stream is None or stream.retired else stream

    async def live(self) -> Stream:
        """All who wait share one attempt to connect."""
        if self.closed:
            raise ToolwaveError(Reason.UNAVAILABLE, "the Dispatcher was closed")
        if stream := self.ready:
            return stream
        if self._connecting is None or self._connecting.done():
            self._connecting = spawn(self._connect(), "connecting")
        connecting = self._connecting
        await asyncio.wait([connecting])
        if connecting.cancelled():
            raise ToolwaveError(Reason.UNAVAILABLE, "the Dispatcher was closed")
        return connecting.result()

    async def close(self) -> None:
        self.closed = True
        if self._connecting:
            self._connecting.cancel()
            await asyncio.gather(self._connecting, return_exceptions=True)
        await asyncio.gather(*(stream.close() for stream in list(self._open)))
        self.host.close()

    def _listed(self, listing: pb.ListToolsResponse) -> None:
        self.offered.update(tool.name for tool in listing.tools)
        self._on_listing(listing)

    async def _connect(self) -> Stream:
        link = self._new_link()
        try:
            await link.open()
        except BaseException:
            await link.close()
            raise
        stream = Stream(link, self.host, self._listed)
        self._open.add(stream)
        stream.closed.add_done_callback(lambda _: self._open.discard(stream))
        try:
            listing = await asyncio.wait_for(stream.registered, _CONNECT_TIMEOUT_S)
            if listing.revision < REVISION:
                problem = f"the server at {self.address} is older than this client; upgrade it"
                raise ToolwaveError(Reason.SERVER_TOO_OLD, problem)
        except BaseException as error:
            await stream.close()
            if isinstance(error, TimeoutError):
                problem = (
                    f"{self.address} did not answer in {_CONNECT_TIMEOUT_S} s; check the address"
                )
                raise ToolwaveError(Reason.UNAVAILABLE, problem) from None
            raise
        self._latest = stream
        return stream
