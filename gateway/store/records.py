"""Typed, versioned records on top of either store, kept apart by tenant."""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

import msgspec

from gateway.errors import ApiError
from gateway.store.interface import FOR_GOOD, Store, StoreDownError, StoreFormatError
from gateway.store.sqlite import SqliteStore
from shared.child import StartupError
from shared.settings.store import StoreSettings

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kind(Generic[T]):
    """Adding a field with a default keeps the version. Any other change needs a new one."""

    name: str
    version: int
    shape: type[T]


class _Envelope(msgspec.Struct):
    version: int
    record: msgspec.Raw


class Records:
    """A record is the JSON `{"version": N, "record": ...}` under the key `kind:tenant:name`."""

    def __init__(self, store: Store, retention: float) -> None:
        self._store = store
        self._retention = retention  # seconds
        self._down = False

    async def start(self) -> None:
        try:
            await self._store.start()
        except StoreFormatError as error:
            await self.close()
            raise StartupError(str(error)) from error
        except StoreDownError as error:
            self._report(error)

    async def close(self) -> None:
        await self._store.close()

    async def get(self, kind: Kind[T], tenant: str, name: str) -> T | None:
        value = await self._ask(self._store.get(_key(kind, tenant, name)))
        return None if value is None else _decode(kind, value)

    async def put(self, kind: Kind[T], tenant: str, name: str, record: T) -> None:
        key = _key(kind, tenant, name)
        await self._ask(self._store.put(key, _encode(kind, record), self._retention))

    async def create(self, kind: Kind[T], tenant: str, name: str, record: T) -> bool:
        """Keep a record for good, whatever the retention, unless there is one already."""
        key = _key(kind, tenant, name)
        return await self._ask(self._store.create(key, _encode(kind, record), FOR_GOOD))

    async def update(
        self, kind: Kind[T], tenant: str, name: str, change: Callable[[T], T | None]
    ) -> T | None:
        """Atomically apply `change`, whose None means "leave it". Returns what is stored now."""
        key = _key(kind, tenant, name)
        while (old := await self._ask(self._store.get(key))) is not None:
            record = _decode(kind, old)
            changed = change(record)
            if changed is None:
                return record
            if await self._ask(self._store.swap(key, old, _encode(kind, changed))):
                return changed
        return None

    async def delete(self, kind: Kind[T], tenant: str, name: str) -> bool:
        return await self._ask(self._store.delete(_key(kind, tenant, name)))

    async def _ask(self, call: Awaitable[T]) -> T:
        try:
            result = await call
        except StoreDownError as error:
            self._report(error)
            raise _unavailable(
                "The store is unavailable; the server's log has the cause. Try again later. A "
                'new response with "store": false does not need it.'
            ) from error
        if self._down:
            self._down = False
            log.info("The store is available again")
        return result

    def _report(self, error: StoreDownError) -> None:
        if not self._down:
            log.warning("The store is unavailable, so requests that need it get a 503: %s", error)
        self._down = True


def open_records(settings: StoreSettings) -> Records:
    return Records(_open_store(settings), settings.store_retention_days * 86400)


def _open_store(settings: StoreSettings) -> Store:
    if not settings.store:
        home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        folder = os.path.expanduser(settings.data_dir or f"{home}/trunkline")
        return SqliteStore(Path(folder), settings.store_max_mb << 20)
    try:
        from gateway.store.redis import RedisStore
    except ModuleNotFoundError as error:
        raise StartupError("--store needs redis: pip install 'trunkline[redis]'") from error
    return RedisStore(settings.store)


def _key(kind: Kind[T], tenant: str, name: str) -> str:
    return f"{kind.name}:{quote(tenant, safe='')}:{name}"


def _encode(kind: Kind[T], record: T) -> bytes:
    return msgspec.json.encode({"version": kind.version, "record": record})


def _decode(kind: Kind[T], value: bytes) -> T:
    try:
        envelope = msgspec.json.decode(value, type=_Envelope)
        if envelope.version > kind.version:
            # A 503, because during an upgrade the retry may reach a newer gateway.
            raise _unavailable(
                f"The stored {kind.name} has format version {envelope.version}, and this release "
                f"reads up to version {kind.version}; upgrade Trunkline."
            )
        return msgspec.json.decode(envelope.record, type=kind.shape)
    except msgspec.DecodeError as error:
        raise ApiError(f"The stored {kind.name} is damaged: {error}", status=500) from error


def _unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="store_unavailable")
