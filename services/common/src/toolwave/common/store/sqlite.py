"""The store in a SQLite file, which the processes of one machine may share."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolwave.common import jsontext
from toolwave.common.store.base import FORMAT_VERSION, Record
from toolwave.common.store.database import Database

_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    tab TEXT NOT NULL, key TEXT NOT NULL, written REAL NOT NULL, expires REAL NOT NULL,
    value BLOB NOT NULL, PRIMARY KEY (tab, key)
);
CREATE INDEX IF NOT EXISTS records_by_age ON records (tab, written);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
CREATE TABLE IF NOT EXISTS usage (tab TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS count_added AFTER INSERT ON records BEGIN
    INSERT INTO usage VALUES (new.tab, length(new.value))
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER IF NOT EXISTS count_changed AFTER UPDATE ON records BEGIN
    UPDATE usage SET bytes = bytes + length(new.value) - length(old.value) WHERE tab = new.tab;
END;
CREATE TRIGGER IF NOT EXISTS count_removed AFTER DELETE ON records BEGIN
    UPDATE usage SET bytes = bytes - length(old.value) WHERE tab = old.tab;
END;
"""
_WRITE = (
    "INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
    "written = excluded.written, expires = excluded.expires, value = excluded.value"
)
_DELETE = (
    "DELETE FROM records WHERE rowid IN "
    "(SELECT rowid FROM records WHERE tab = ? ORDER BY written {0}, rowid {0} LIMIT {1})"
)
_USED = "SELECT bytes FROM usage WHERE tab = ?"
_SWEEP_EVERY_S = 10


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SCHEMA, FORMAT_VERSION)
        # Another process may hold the file's lock, and the event loop must not wait for that.
        self._thread = ThreadPoolExecutor(1, "toolwave-store")
        self._reader = Database(path, _SCHEMA, FORMAT_VERSION)
        self._reader_open = False
        self._swept_s = self._written_s = 0.0

    async def get(self, table: str, keys: Sequence[str]) -> dict[str, bytes]:
        query = (
            "SELECT key, value FROM records WHERE expires > ? AND tab = ? "
            "AND key IN (SELECT value FROM json_each(?))"
        )
        values = (time.time(), table, jsontext.dumps(keys))
        if not self._reader_open:
            rows = await self._run(lambda: _select(self._reader, query, values))
            self._reader_open = True
            return dict(rows)
        # A reader waits for no lock, and takes a tenth of the time that a change of thread does.
        return dict(_select(self._reader, query, values))

    async def newest(self, table: str, count: int) -> list[bytes]:
        query = (
            "SELECT key, value FROM records WHERE expires > ? AND tab = ? "
            "ORDER BY written DESC, rowid DESC LIMIT ?"
        )
        rows = await self._run(lambda: _select(self._database, query, (time.time(), table, count)))
        return [value for _, value in rows]

    async def put(self, records: Sequence[Record]) -> None:
        await self._run(lambda: self._put(records))

    async def claim(self, record: Record, start: bytes) -> bytes | None:
        return await self._run(lambda: self._claim(record, start))

    async def close(self) -> None:
        for database in (self._reader, self._database):
            await self._run(database.close)
        self._thread.shutdown()

    def _run[T](self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _put(self, records: Sequence[Record]) -> None:
        with self._database.transaction() as db:
            for table, key, value, ttl_s, keep, keep_bytes in records:
                now_s = self._sweep(db)
                db.execute(_WRITE, (table, key, now_s, now_s + ttl_s, value))
                if keep is not None:
                    db.execute(_DELETE.format("DESC", "-1 OFFSET ?"), (table, keep))
                while (
                    keep_bytes is not None
                    and db.execute(_USED, (table,)).fetchone()[0] > keep_bytes
                ):
                    db.execute(_DELETE.format("ASC", "1"), (table,))

    def _claim(self, record: Record, start: bytes) -> bytes | None:
        table, key, value, ttl_s, *_ = record
        with self._database.transaction() as db:
            now_s = self._sweep(db)
            row = (table, key, now_s, now_s + ttl_s, value, now_s, len(start), start)
            if db.execute(f"{_WRITE} WHERE expires <= ? OR substr(value, 1, ?) = ?", row).rowcount:
                return None
            query = "SELECT value FROM records WHERE tab = ? AND key = ?"
            return bytes(db.execute(query, (table, key)).fetchone()[0])

    def _sweep(self, db: sqlite3.Connection) -> float:
        """Return the time, which differs for each write, so that their order is kept."""
        now_s = self._written_s = max(time.time(), self._written_s + 1e-6)
        if now_s - self._swept_s > _SWEEP_EVERY_S:
            self._swept_s = now_s
            db.execute("DELETE FROM records WHERE expires <= ?", (now_s,))
        return now_s


def _select(database: Database, query: str, values: Sequence[object]) -> list[tuple[str, bytes]]:
    with database.transaction() as db:
        return db.execute(query, values).fetchall()
