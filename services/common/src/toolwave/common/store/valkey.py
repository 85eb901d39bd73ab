"""The store in Valkey.

A record is the string `toolwave:NAME:TABLE:KEY`: a byte for its format, then its value. A table
also has its keys in order of age, and their sizes, so that it can be listed and trimmed.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.asyncio.retry import Retry
from valkey.backoff import NoBackoff
from valkey.exceptions import ConnectionError, ValkeyError

from toolwave.common.principals import scoped
from toolwave.common.store.base import FORMAT_VERSION, Record
from toolwave.wire.errors import Reason, ToolwaveError

_FORMAT = bytes([FORMAT_VERSION])
_PATIENCE_S = 3
_CLOSED = RuntimeError
"""What uvloop raises for a write to a connection that has closed."""

_PUT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
for at = 1, #ARGV, 6 do
  local tab, key, value = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local ttl_ms = tonumber(ARGV[at + 3])
  local keep, keep_bytes = tonumber(ARGV[at + 4]), tonumber(ARGV[at + 5])
  local order, sizes = tab .. 'order', tab .. 'sizes'
  now = now + 1
  redis.call('SET', tab .. ':' .. key, value, 'PX', ttl_ms)
  redis.call('ZADD', order, string.format('%.0f', now), key)
  local grown = #value - 1 - (redis.call('HGET', sizes, ':' .. key) or 0)
  redis.call('HSET', sizes, ':' .. key, #value - 1)
  local used = redis.call('HINCRBY', sizes, 'used', grown)
  -- Expired keys go a few at a time, so that no write takes long.
  local sweeps = 20
  while true do
    local oldest = redis.call('ZRANGE', order, 0, 0, 'WITHSCORES')
    if not oldest[1] then break end
    sweeps = sweeps - 1
    local expired = sweeps > 0 and tonumber(oldest[2]) < now - ttl_ms * 1000
    local over = keep and redis.call('ZCARD', order) > keep or keep_bytes and used > keep_bytes
    if not (expired or over) then break end
    local size = redis.call('HGET', sizes, ':' .. oldest[1]) or 0
    used = redis.call('HINCRBY', sizes, 'used', 0 - size)
    redis.call('HDEL', sizes, ':' .. oldest[1])
    redis.call('ZREM', order, oldest[1])
    redis.call('UNLINK', tab .. ':' .. oldest[1])
  end
  redis.call('PEXPIRE', order, ttl_ms)
  redis.call('PEXPIRE', sizes, ttl_ms)
end
"""
_CLAIM = """
local held = redis.call('GET', KEYS[1])
if held and held:sub(1, #ARGV[1]) ~= ARGV[1] then return held end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
"""


class ValkeyStore:
    def __init__(self, url: str, name: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=32,
                timeout=None,
                socket_timeout=None,
                # A connection may have died while idle. Every command here is safe to repeat.
                retry=Retry(NoBackoff(), 1),
                retry_on_error=[ConnectionError, _CLOSED],
            )
        except ValueError:  # The URL may hold a password, so it is not quoted.
            problem = (
                "valkey_url is wrong; write valkey://[:PASSWORD@]HOST:PORT, or valkeys:// for TLS"
            )
            raise ToolwaveError(Reason.INVALID_SETTING, problem) from None
        self._valkey: Any = Valkey.from_pool(pool)
        self._name = name
        self._put = self._valkey.register_script(_PUT)
        self._claim = self._valkey.register_script(_CLAIM)

    async def get(self, table: str, keys: Sequence[str]) -> dict[str, bytes]:
        start = self._table(table)
        found = await _tried(self._valkey.mget([f"{start}:{key}" for key in keys])) if keys else []
        return {key: _value(data) for key, data in zip(keys, found, strict=True) if data}

    async def newest(self, table: str, count: int) -> list[bytes]:
        keys = await _tried(self._valkey.zrevrange(f"{self._table(table)}order", 0, count - 1))
        return list((await self.get(table, [key.decode() for key in keys])).values())

    async def put(self, records: Sequence[Record]) -> None:
        arguments: list[bytes | str | int] = []
        for table, key, value, ttl_s, *limits in records:
            arguments += (self._table(table), key, _FORMAT + value, round(ttl_s * 1000))
            arguments += ("" if limit is None else limit for limit in limits)
        await _tried(self._put(args=arguments))

    async def claim(self, record: Record, start: bytes) -> bytes | None:
        key = f"{self._table(record.table)}:{record.key}"
        arguments = (_FORMAT + start, _FORMAT + record.value, round(record.ttl_s * 1000))
        held = await _tried(self._claim([key], arguments))
        return _value(held) if held else None

    async def close(self) -> None:
        await self._valkey.aclose()

    def _table(self, table: str) -> str:
        return f"toolwave:{self._name}:{scoped(table, '')}"


async def _tried(command: Any) -> Any:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return await command
    except (ValkeyError, OSError, _CLOSED) as error:
        said = str(error)[:200] or f"no answer in {_PATIENCE_S} s"
        problem = f"Valkey cannot be used: {said}; check it, and valkey_url"
        raise ToolwaveError(Reason.STORE_UNAVAILABLE, problem) from None


def _value(data: bytes) -> bytes:
    if not data.startswith(_FORMAT):
        problem = (
            f"a later toolwave wrote a record in Valkey, in format {data[0]}; upgrade this one"
        )
        raise ToolwaveError(Reason.STORE_UNAVAILABLE, problem)
    return data[1:]
