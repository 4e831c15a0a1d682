"""A store in one SQLite file, shared by the gateways of a host."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trunkline.gateway.store.interface import (
    FOR_GOOD,
    PINNED,
    StoreDownError,
    StoreFormatError,
    StoreFullError,
)
from trunkline.gateway.store.reserve import NO_SPACE, Reserve, locked

T = TypeVar("T")

FILE_NAME = "store.sqlite3"
FILE_VERSION = 1
APPLICATION_ID = int.from_bytes(b"Trnk")
PATIENCE = 5.0  # seconds to wait for another process's lock
SWEEP_INTERVAL = 60.0
SWEEP_ROWS = 64  # in one transaction, so that other gateways never wait long
_SLIGHT_GROWTH = 64  # bytes; so cancelling and renewing a lease work on a full disk
_LAST = chr(0x10FFFF)
# SQLite reports a used-up quota as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)

SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE records (key TEXT NOT NULL PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FILE_VERSION};
COMMIT;
"""


class SqliteStore:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._path = folder / FILE_NAME
        self._max_bytes = max_bytes
        self._reserve = Reserve(folder)
        self._thread = ThreadPoolExecutor(1, "store")  # the only one to touch the connection
        self._connection: sqlite3.Connection | None = None
        self._sweeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._sweeper = asyncio.create_task(self._keep_sweeping())
        await self._run(_size)  # which opens the file, on a full disk with the reserve's room
        await self._run(lambda db: self._reserve.require(), may_spend=False)

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM records WHERE key = ? AND expires > ?"
        rows = await self._run(lambda db: db.execute(query, (key, time.time())).fetchall())
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes, seconds: float, listed: bool = False) -> None:
        await self._add("REPLACE INTO records VALUES (?, ?, ?)", key, time.time() + seconds, value)

    async def scan(
        self, prefix: str, after: str, limit: int, descending: bool
    ) -> list[tuple[str, bytes]]:
        low, high = prefix, prefix + _LAST
        if after:
            low, high = (low, prefix + after) if descending else (prefix + after, high)
        query = (  # the plus keeps the planner off the index of expiries
            "SELECT key, value FROM records WHERE key > ? AND key < ? AND +expires > ? "
            f"ORDER BY key {'DESC' if descending else 'ASC'} LIMIT ?"
        )
        values = low, high, time.time(), limit
        rows = await self._run(lambda db: db.execute(query, values).fetchall())
        return [(key.removeprefix(prefix), value) for key, value in rows]

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        query = (
            "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
            "SET expires = excluded.expires, value = excluded.value WHERE expires <= ?"
        )
        now = time.time()
        return await self._add(query, key, now + seconds, value, now)

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        query = "UPDATE records SET value = ? WHERE key = ? AND expires > ? AND value = ?"
        change = self._add if len(new) > len(old) + _SLIGHT_GROWTH else self._change
        return await change(query, new, key, time.time(), old)

    async def keep(self, key: str, seconds: float) -> bool:
        query = "UPDATE records SET expires = ? WHERE key = ? AND expires > ?"
        now = time.time()
        return await self._change(query, now + seconds, key, now)

    async def delete(self, key: str) -> bool:
        query = "DELETE FROM records WHERE key = ? AND expires > ?"
        return await self._change(query, key, time.time())

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    async def sweep(self) -> None:
        """Remove what has expired, then what would expire soonest until the file fits."""
        while await self._drop("expires <= ?", time.time()):
            pass
        if await self._run(_size) <= self._max_bytes:
            return
        most = self._max_bytes + await self._run(_pinned_bytes)
        droppable = f"expires <= ? AND key NOT GLOB '{PINNED}*'"
        horizon = time.time() + FOR_GOOD / 2
        while await self._run(_size) > most and await self._drop(droppable, horizon):
            pass

    async def _drop(self, condition: str, until: float) -> bool:
        query = (
            "DELETE FROM records WHERE rowid IN "
            f"(SELECT rowid FROM records WHERE {condition} ORDER BY expires LIMIT ?)"
        )
        try:
            return await self._change(query, until, SWEEP_ROWS)
        except StoreFullError:  # the reserve is only sure to cover one
            return await self._change(query, until, 1)

    async def _keep_sweeping(self) -> None:
        while True:
            with contextlib.suppress(StoreDownError):
                await self.sweep()
            await asyncio.sleep(SWEEP_INTERVAL)

    async def _add(self, query: str, *values: object) -> bool:
        """A change that needs room, and must not take the reserve's."""

        def attempt(db: sqlite3.Connection) -> bool:
            self._reserve.require()
            return db.execute(query, values).rowcount > 0

        def add(db: sqlite3.Connection) -> bool:
            try:
                return attempt(db)
            except (sqlite3.Error, OSError) as error:
                if not _lacks_room(error):
                    raise
            _empty_log(db)  # deletes may have freed room that is not yet the disk's
            return attempt(db)

        return await self._run(add, may_spend=False)

    async def _change(self, query: str, *values: object) -> bool:
        return await self._run(lambda db: db.execute(query, values).rowcount > 0)

    async def _run(self, action: Callable[[sqlite3.Connection], T], may_spend: bool = True) -> T:
        def run() -> T:
            try:
                return self._attempt(action, may_spend)
            except (sqlite3.Error, OSError) as error:
                if _lacks_room(error):  # the connection stays, since a new one would need room
                    raise StoreFullError(f"the disk of {self._path} is full") from error
                self._disconnect()
                raise StoreDownError(f"{self._path}: {error}") from error

        try:
            # Without this, the calls queued behind a locked file would each wait for it in turn.
            async with asyncio.timeout(2 * PATIENCE):
                return await asyncio.wrap_future(self._thread.submit(run))
        except TimeoutError:
            raise StoreDownError(f"{self._path} is busy") from None

    def _attempt(self, action: Callable[[sqlite3.Connection], T], may_spend: bool) -> T:
        folder = self._path.parent
        try:
            if self._connection is None:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Gateways start together, and SQLite does not wait for the lock that WAL needs.
                with locked(folder):
                    self._connection = _connect(self._path)
            return action(self._connection)
        except sqlite3.Error as error:
            if not may_spend or not _lacks_room(error):
                raise
        with locked(folder), self._reserve.spent():
            db = self._connection = self._connection or _connect(self._path)
            _empty_log(db)
            result = action(db)
            _empty_log(db)
            return result

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _lacks_room(error: sqlite3.Error | OSError) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_SPACE
    return getattr(error, "sqlite_errorcode", None) in _NO_ROOM  # absent from the module's own


def _empty_log(db: sqlite3.Connection) -> None:
    """Only this gives room back to the disk."""
    with contextlib.suppress(sqlite3.Error):
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _size(db: sqlite3.Connection) -> int:
    return _pragma(db, "page_count") * _pragma(db, "page_size")


def _pinned_bytes(db: sqlite3.Connection) -> int:
    """With their index entries and a page's unused end, roughly."""
    query = "SELECT total(1.01 * length(value) + 512) FROM records WHERE key > ? AND key < ?"
    return int(db.execute(query, (PINNED, PINNED + _LAST)).fetchall()[0][0])


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(mode=0o600)  # it holds users' conversations
    db = sqlite3.connect(path, timeout=PATIENCE, isolation_level=None)
    try:
        _prepare(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    if not db.execute("SELECT name FROM sqlite_master").fetchall():
        db.executescript(SCHEMA)
    if _pragma(db, "application_id") != APPLICATION_ID:
        raise StoreFormatError(f"{path} belongs to another program; choose another --data-dir")
    if (version := _pragma(db, "user_version")) > FILE_VERSION:
        raise StoreFormatError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FILE_VERSION}; upgrade Trunkline or choose another --data-dir"
        )
    db.execute("PRAGMA journal_mode = WAL").fetchall()
    db.execute("PRAGMA synchronous = NORMAL")  # a power cut may lose the last writes, not the file
