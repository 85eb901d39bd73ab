"""The request ids of all the servers that share a store, and this server's lease on its own."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from toolwave.common.settings import Settings
from toolwave.common.store import Record, open_store
from toolwave.dispatcher.once.record import TOKEN_BYTES, RequestRecord, unpack
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.tasks import spawn

log = logging.getLogger("toolwave")

_ANSWERS = {False: "named", True: "private"}
_KEPT_S = {False: 24 * 3600, True: 3600}
NOBODY = "nobody"
"""The server of an id whose first write failed. It has no lease."""
_INLINE_BYTES = 1000
_POLL_S = (0.01, 0.25)
_REST_S = 3.0
_MAX_RELEASES = 10_000
_LAST_WRITES_S = 5.0


class Ticket(NamedTuple):
    """One attempt's hold on a request id."""

    key: str
    private: bool
    token: bytes

    @classmethod
    def new(cls, key: str, private: bool) -> Ticket:
        return cls(key, private, secrets.token_bytes(TOKEN_BYTES))


class Held(NamedTuple):
    record: RequestRecord
    earlier: RequestRecord | None


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.server = secrets.token_hex(8)
        self._store, self._answers = (
            open_store(settings, "requests"),
            open_store(settings, "answers"),
        )
        self._lease_s = settings.lease_ms / 1000
        self._cancel_patience_s = settings.stop_grace_ms / 1000 + 2
        self._silent: tuple[float, ToolwaveError] | None = None
        """When the store last kept a write waiting and then failed it."""
        self._answer_bytes = settings.output_store_bytes
        self._renewed_s = -self._lease_s
        self._renewer: asyncio.Task[None] | None = None
        self._writes: set[asyncio.Task[None]] = set()

    async def acquire(
        self,
        ticket: Ticket,
        digest: bytes,
        resumed: bool,
        cancelled: Callable[[], bool],
        gave_up: Callable[[], bool],
    ) -> Held | pb.RunBatchResponse | None:
        """Get the id or its answer, waiting while a live server holds it.

        A cancel is passed on to a holder that has lost its caller. None if the wait was given up.
        """
        record, start, earlier, delay_s = RequestRecord(digest), ticket.token, None, _POLL_S[0]
        deadline_s = math.inf
        while True:
            record.server = self.server
            try:
                other = await self.write(ticket, record, start)
            except ToolwaveError:
                # The write may have arrived, and must then not block a retry.
                if self._renewer and (earlier or not ticket.private or resumed):
                    self.release(ticket, earlier or RequestRecord(digest, NOBODY))
                raise
            if other is None or other.startswith(ticket.token):
                return Held(record, earlier)
            found = unpack(other)
            if found.digest != digest:
                problem = "that request_id was used for another batch; give this one a new id"
                raise ToolwaveError(Reason.REQUEST_ID_REUSED, problem)
            if found.done:
                return await self._answer(found, ticket._replace(token=other[:TOKEN_BYTES]))
            if not (found.server and await self._store.get("leases", [found.server])):
                # All of it must still be the same: its holder may be slow, not dead.
                record, start, earlier = unpack(other), other, found
            elif gave_up() or time.monotonic() > deadline_s:
                return None
            else:
                if cancelled() and deadline_s == math.inf:
                    deadline_s, delay_s = time.monotonic() + self._cancel_patience_s, _POLL_S[0]
                    mark = Record("cancels", other[:TOKEN_BYTES].hex(), b"1", _KEPT_S[True])
                    await self._store.claim(mark, b"1")
                record, start, earlier = RequestRecord(digest), ticket.token, None
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _POLL_S[1])

    async def write(
        self, ticket: Ticket, record: RequestRecord, start: bytes = b""
    ) -> bytes | None:
        """If another attempt holds the id, return its record instead."""
        began_s = time.monotonic()
        if self._silent and began_s - self._silent[0] < _REST_S:
            raise ToolwaveError(self._silent[1].reason, self._silent[1].message)
        try:
            return await self._write(ticket, record, start)
        except ToolwaveError as error:
            if time.monotonic() - began_s > 1:
                self._silent = time.monotonic(), error
            raise

    async def _write(self, ticket: Ticket, record: RequestRecord, start: bytes) -> bytes | None:
        if record.server == self.server and time.monotonic() - self._renewed_s > self._lease_s / 2:
            await self._renew()
            self._renewer = self._renewer or spawn(self._keep_lease(), "lease")
        stored = Record("ids", ticket.key, record.packed(ticket.token), _KEPT_S[ticket.private])
        return await self._store.claim(stored, start or ticket.token)

    async def is_cancelled(self, ticket: Ticket) -> bool:
        with contextlib.suppress(ToolwaveError):
            return bool(await self._store.get("cancels", [ticket.token.hex()]))
        return False

    def release(self, ticket: Ticket, record: RequestRecord) -> None:
        """In the background, and until it works, since others wait while this server lives."""
        if len(self._writes) < _MAX_RELEASES or record.server != NOBODY:
            task = spawn(self._release(ticket, record), "request id")
            self._writes.add(task)
            task.add_done_callback(self._writes.discard)

    async def close(self) -> None:
        if self._writes:
            await asyncio.wait(self._writes, timeout=_LAST_WRITES_S)
        tasks = [*self._writes, *filter(None, [self._renewer])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._store.close()
        await self._answers.close()

    async def _release(self, ticket: Ticket, record: RequestRecord) -> None:
        if len(answer := record.answer) > _INLINE_BYTES:
            record.answer = b""
            table, ttl_s = _ANSWERS[ticket.private], _KEPT_S[ticket.private]
            kept = Record(table, ticket.token.hex(), answer, ttl_s, None, self._answer_bytes // 2)
            await self._persist(lambda: self._answers.put([kept]), self._lease_s)
        await self._persist(lambda: self.write(ticket, record), _KEPT_S[True])

    async def _persist(
        self, write: Callable[[], Coroutine[Any, Any, object]], patience_s: float
    ) -> None:
        deadline_s, delay_s = time.monotonic() + patience_s, 0.05
        while time.monotonic() < deadline_s:
            with contextlib.suppress(ToolwaveError):
                await write()
                return
            await asyncio.sleep(delay_s := min(2 * delay_s, self._lease_s / 3))

    async def _answer(self, record: RequestRecord, ticket: Ticket) -> pb.RunBatchResponse:
        table, key = _ANSWERS[ticket.private], ticket.token.hex()
        if data := record.answer or (await self._answers.get(table, [key])).get(key):
            return pb.RunBatchResponse.FromString(data)
        problem = "that request_id has run, but its answer is no longer kept; check its effects"
        raise ToolwaveError(Reason.RESULT_EXPIRED, problem)

    async def _renew(self) -> None:
        began_s = time.monotonic()
        await self._store.claim(Record("leases", self.server, b"1", self._lease_s), b"1")
        self._renewed_s = began_s

    async def _keep_lease(self) -> None:
        failing = False
        while True:
            await asyncio.sleep(self._lease_s / 3)
            try:
                await self._renew()
                failing = False
            except ToolwaveError as error:
                if not failing:
                    log.warning("batches with a request_id are refused for now: %s", error)
                failing = True
