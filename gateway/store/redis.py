"""A store in Redis or Valkey, shared by gateways on any host."""

import asyncio
import math
from typing import Any
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.store.interface import StoreDownError
from shared.child import StartupError

PREFIX = "trunkline:"
PATIENCE = 5.0  # seconds
CONNECTIONS = 32

SWAP = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return 1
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

    async def put(self, key: str, value: bytes, seconds: float) -> None:
        await self._run("SET", PREFIX + key, value, "PX", math.ceil(seconds * 1000))

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        milliseconds = math.ceil(seconds * 1000)
        return bool(await self._run("SET", PREFIX + key, value, "PX", milliseconds, "NX"))

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        return bool(await self._run("EVAL", SWAP, 1, PREFIX + key, old, new))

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
        except (RedisError, OSError) as error:
            raise StoreDownError(f"Redis: {error}") from error
