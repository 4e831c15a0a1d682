"""Typed, versioned records on top of either store, kept apart by tenant."""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast
from urllib.parse import quote

import msgspec

from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.interface import (
    FOR_GOOD,
    PINNED,
    Store,
    StoreDownError,
    StoreFormatError,
    StoreFullError,
)
from trunkline.gateway.store.sqlite import SqliteStore
from trunkline.shared.child import StartupError
from trunkline.shared.settings.store import StoreSettings

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kind(Generic[T]):
    """Adding a field with a default keeps the version. Any other change needs a new one."""

    name: str
    version: int
    shape: type[T]
    # The first version that can hold a record. Older gateways go on reading what they understand.
    version_of: Callable[[T], int] | None = None
    pinned: bool = False  # never dropped to make room
    listed: bool = False  # `scan` finds those that were `put`, whose names have no colon


_PROBE = Kind("probe", 1, int)


class _Envelope(msgspec.Struct):
    version: int
    record: msgspec.Raw


class Records:
    """A record is the JSON `{"version": N, "record": ...}` under the key `kind:tenant:name`.

    One of plain bytes is a byte with its version, and then those.
    """

    def __init__(self, store: Store, retention: float) -> None:
        self._store = store
        self.retention = retention  # seconds
        self._down = False
        self._full = False  # as the last write found it

    async def start(self) -> None:
        try:
            await self._store.start()
        except StoreFormatError as error:
            await self.close()
            raise StartupError(str(error)) from error
        except StoreFullError as error:
            self._report_full(error)
        except StoreDownError as error:
            self._report(error)

    async def close(self) -> None:
        await self._store.close()

    async def get(self, kind: Kind[T], tenant: str, name: str) -> T | None:
        value = await self._ask(self._store.get(_key(kind, tenant, name)))
        return None if value is None else _decode(kind, value)

    async def check(self) -> None:
        """Raise now what a write would probably raise later."""
        await (self.put(_PROBE, "", "", 0, 1) if self._full else self.get(_PROBE, "", ""))

    async def scan(
        self,
        kind: Kind[T],
        tenant: str,
        limit: int,
        after: str = "",
        *,
        descending: bool = False,
    ) -> dict[str, T]:
        """By name, in the names' order."""
        found = await self._ask(self._store.scan(_key(kind, tenant, ""), after, limit, descending))
        return {name: _decode(kind, value) for name, value in found}

    async def put(
        self, kind: Kind[T], tenant: str, name: str, record: T, seconds: float | None = None
    ) -> None:
        key, value = _key(kind, tenant, name), _encode(kind, record)
        await self._ask(self._store.put(key, value, seconds or self.retention, kind.listed))
        if self._full and kind is not _PROBE:
            self._full = False
            log.info("The store has room again")

    async def create(
        self, kind: Kind[T], tenant: str, name: str, record: T, seconds: float = FOR_GOOD
    ) -> bool:
        """Keep a record, whatever the retention, unless there is one already."""
        key = _key(kind, tenant, name)
        return await self._ask(self._store.create(key, _encode(kind, record), seconds))

    async def keep(self, kind: Kind[T], tenant: str, name: str, seconds: float) -> bool:
        """Make a record expire that long from now. False if it is gone."""
        return await self._ask(self._store.keep(_key(kind, tenant, name), seconds))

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
        except StoreFullError as error:
            self._report_full(error)
            raise ApiError(
                "The store is full. Delete stored responses or files, or have the operator free "
                'space for it. A new response with "store": false does not need it.',
                status=503,
                code="store_full",
            ) from error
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

    def _report_full(self, error: StoreFullError) -> None:
        if not self._full:
            log.warning("The store takes no more writes: %s", error)
        self._full = True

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
        from trunkline.gateway.store.redis import RedisStore
    except ModuleNotFoundError as error:
        raise StartupError("--store needs redis: pip install 'trunkline[redis]'") from error
    return RedisStore(settings.store)


def _key(kind: Kind[T], tenant: str, name: str) -> str:
    return f"{PINNED * kind.pinned}{kind.name}:{quote(tenant, safe='')}:{name}"


def _encode(kind: Kind[T], record: T) -> bytes:
    if isinstance(record, bytes):
        return bytes([kind.version]) + record
    version = kind.version_of(record) if kind.version_of else kind.version
    return msgspec.json.encode({"version": version, "record": record})


def _decode(kind: Kind[T], value: bytes) -> T:
    if kind.shape is bytes:
        _check_version(kind, value[0])
        return cast(T, value[1:])
    try:
        envelope = msgspec.json.decode(value, type=_Envelope)
        _check_version(kind, envelope.version)
        return msgspec.json.decode(envelope.record, type=kind.shape)
    except msgspec.DecodeError as error:
        raise ApiError(f"The stored {kind.name} is damaged: {error}", status=500) from error


def _check_version(kind: Kind[T], version: int) -> None:
    if version > kind.version:
        # A 503, because during an upgrade the retry may reach a newer gateway.
        raise _unavailable(
            f"The stored {kind.name} has format version {version}, and this release reads up to "
            f"version {kind.version}; upgrade Trunkline."
        )


def _unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="store_unavailable")
