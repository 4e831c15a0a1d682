"""A store in Redis or Valkey, shared by gateways on any host."""

import asyncio
import math
from typing import Any
from urllib.parse import urlsplit

from redis import OutOfMemoryError, RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from trunkline.gateway.store.interface import StoreDownError, StoreFullError
from trunkline.shared.child import StartupError

PREFIX = "trunkline:"
PATIENCE = 5.0  # seconds
CONNECTIONS = 32

SWAP = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return 1
"""
# The names under a prefix are a sorted set. Those whose values are gone leave it when they are met.
PUT_LISTED = """
redis.call('SET', ARGV[1] .. ARGV[2], ARGV[3], 'PX', ARGV[4])
redis.call('ZADD', KEYS[1], 0, ARGV[2])
for _, name in ipairs(redis.call('ZRANGE', KEYS[1], 0, 1)) do
  if redis.call('EXISTS', ARGV[1] .. name) == 0 then redis.call('ZREM', KEYS[1], name) end
end
"""
SCAN = """
local found, from, left = {}, ARGV[3], tonumber(ARGV[5])
while left > 0 do
  local names = redis.call(ARGV[2], KEYS[1], from, ARGV[4], 'LIMIT', 0, left)
  if #names == 0 then break end
  for _, name in ipairs(names) do
    local value = redis.call('GET', ARGV[1] .. name)
    if value then
      found[#found + 1], left = {name, value}, left - 1
    else
      redis.call('ZREM', KEYS[1], name)
    end
    from = '(' .. name
  end
end
return found
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.fragment or (parts.hostname and "@" in parts.query):
                raise ValueError  # part of a password would be taken for the host, and logged
            # One retry replaces a connection that a restart of the server has closed.
            pool = BlockingConnectionPool.from_url(
                url, max_connections=CONNECTIONS, retry=Retry(NoBackoff(), 1)
            )
            # This checks the URL's options, and opens nothing.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            # The cause may quote the password.
            raise StartupError(
                "--store must look like redis://[user:password@]host[:port][/db], rediss://... or "
                "unix://path, with any of / ? # @ in the password percent-encoded"
            ) from None
        self._client = Redis.from_pool(pool)

    async def start(self) -> None:
        await self._run("PING")

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._run("GET", PREFIX + key)
        return value

    async def put(self, key: str, value: bytes, seconds: float, listed: bool = False) -> None:
        milliseconds = math.ceil(seconds * 1000)
        if listed:
            head, _, name = key.rpartition(":")
            await self._run("EVAL", PUT_LISTED, 1, *_listing(f"{head}:"), name, value, milliseconds)
        else:
            await self._run("SET", PREFIX + key, value, "PX", milliseconds)

    async def scan(
        self, prefix: str, after: str, limit: int, descending: bool
    ) -> list[tuple[str, bytes]]:
        command, start, end = ("ZREVRANGEBYLEX", *"+-") if descending else ("ZRANGEBYLEX", *"-+")
        start = f"({after}" if after else start
        found = await self._run("EVAL", SCAN, 1, *_listing(prefix), command, start, end, limit)
        return [(name.decode(), value) for name, value in found]

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        milliseconds = math.ceil(seconds * 1000)
        return bool(await self._run("SET", PREFIX + key, value, "PX", milliseconds, "NX"))

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        return bool(await self._run("EVAL", SWAP, 1, PREFIX + key, old, new))

    async def keep(self, key: str, seconds: float) -> bool:
        return bool(await self._run("PEXPIRE", PREFIX + key, math.ceil(seconds * 1000)))

    async def delete(self, key: str) -> bool:
        return bool(await self._run("DEL", PREFIX + key))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, *command: str | bytes | int) -> Any:
        try:
            async with asyncio.timeout(PATIENCE):
                return await self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except TimeoutError as error:
            raise StoreDownError(f"Redis did not answer in {PATIENCE:g} seconds") from error
        except OutOfMemoryError as error:
            raise StoreFullError(f"Redis is at its maxmemory: {error}") from error
        except (RedisError, OSError) as error:
            raise StoreDownError(f"Redis: {error}") from error


def _listing(prefix: str) -> tuple[str, str]:
    """The key of the sorted set, and what makes a key of one of its names."""
    return f"{PREFIX}names:{prefix}", PREFIX + prefix
