"""What every store does."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from toolwave.common.principals import scoped

FORMAT_VERSION = 1


class Record(NamedTuple):
    table: str
    key: str
    value: bytes
    ttl_s: float
    """The same for all of a table, unless it is written only by `claim`."""
    keep: int | None = None
    """Trim the table to its newest so many."""
    keep_bytes: int | None = None
    """Trim the table to its newest values of this size in all."""


class Store(Protocol):
    """Its methods raise ToolwaveError if the store is down."""

    async def get(self, table: str, keys: Sequence[str]) -> dict[str, bytes]: ...
    async def newest(self, table: str, count: int) -> list[bytes]: ...

    async def put(self, records: Sequence[Record]) -> None:
        """All of them or none."""

    async def claim(self, record: Record, start: bytes) -> bytes | None:
        """Write, unless the key has a value that does not begin with `start`; then return that."""

    async def close(self) -> None: ...


class Scoped:
    """One principal's part of a store."""

    def __init__(self, store: Store, principal: str) -> None:
        self._store, self._prefix = store, scoped(principal, "")

    async def get(self, table: str, keys: Sequence[str]) -> dict[str, bytes]:
        return await self._store.get(self._prefix + table, keys)

    async def newest(self, table: str, count: int) -> list[bytes]:
        return await self._store.newest(self._prefix + table, count)

    async def put(self, records: Sequence[Record]) -> None:
        await self._store.put([self._own(record) for record in records])

    async def claim(self, record: Record, start: bytes) -> bytes | None:
        return await self._store.claim(self._own(record), start)

    async def close(self) -> None:
        """The store stays open for the others."""

    def _own(self, record: Record) -> Record:
        return record._replace(table=self._prefix + record.table)
