"""Records that expire, in named tables: in SQLite, or in Valkey for replicas to share."""

import hashlib
import socket
from urllib.parse import urlsplit

from toolwave.common.settings import Settings
from toolwave.common.store.base import Record, Scoped, Store
from toolwave.common.store.sqlite import SqliteStore
lazy from toolwave.common.store.valkey import ValkeyStore

__all__ = ["Record", "Scoped", "Store", "open_store", "store_name"]


def open_store(settings: Settings, name: str) -> Store:
    """Each name is a file or a connection of its own, so that large writes delay no small ones."""
    if settings.valkey_url:
        return ValkeyStore(settings.valkey_url, name)
    return SqliteStore(settings.state_dir / f"{name}.sqlite3")


def store_name(settings: Settings) -> str:
    place = f"{socket.gethostname()} {settings.state_dir}"
    if settings.valkey_url:
        url = urlsplit(settings.valkey_url)
        place = url.netloc.rpartition("@")[2] + url.path
    return hashlib.sha256(place.encode(errors="replace")).hexdigest()[:16]
