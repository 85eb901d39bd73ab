"""A load balancer on loopback, whose connections can be cut."""

import asyncio
import contextlib
import itertools


class Relay:
    def __init__(self, *targets: str):
        self.targets, self.connections = list(targets), 0
        self._turns, self._writers = itertools.count(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop()
        while self._writers:
            await asyncio.sleep(0.01)

    def drop(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _carry(self, reader, writer):
        self.connections += 1
        writers = [writer]
        self._writers.add(writer)
        with contextlib.suppress(OSError):
            target = self.targets[next(self._turns) % len(self.targets)]
            far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
            writers.append(far_writer)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        for each in writers:
            each.transport.abort()
        self._writers.discard(writer)


async def _copy(reader, writer):
    with contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.transport.abort()
