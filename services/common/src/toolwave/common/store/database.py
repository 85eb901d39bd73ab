"""A private SQLite file in the state folder, with a format version. Processes may share it."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from toolwave.wire.errors import Reason, ToolwaveError


class Database:
    """It is opened on first use, and may be used from any thread."""

    def __init__(self, path: Path, schema: str, version: int) -> None:
        self._path, self._schema, self._version = path, schema, version
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self._db = self._db or self._open()
                with self._db:
                    yield self._db
        except (OSError, sqlite3.Error) as error:
            problem = f"cannot use {self._path}: {error}; check TOOLWAVE_STATE_DIR and its disk"
            raise ToolwaveError(Reason.STORE_UNAVAILABLE, problem) from None

    def close(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db.close()
                self._db = None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        db = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
        with contextlib.ExitStack() as on_error:
            on_error.callback(db.close)
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > self._version:
                raise sqlite3.DatabaseError(f"a later toolwave wrote it, in format {version}")
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
                "PRAGMA journal_size_limit = 16777216;"
            )
            if version < self._version:
                stamp = f"PRAGMA user_version = {self._version};"
                db.executescript(f"BEGIN IMMEDIATE; {self._schema} {stamp} COMMIT;")
            on_error.pop_all()
        return db
