"""A store in one SQLite file, shared by the gateways of a host."""

import asyncio
import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.store.interface import FOR_GOOD, StoreDownError, StoreFormatError

T = TypeVar("T")

FILE_NAME = "store.sqlite3"
FILE_VERSION = 1
APPLICATION_ID = int.from_bytes(b"Trnk")
PATIENCE = 5.0  # seconds to wait for another process's lock
SWEEP_INTERVAL = 60.0
SWEEP_ROWS = 64  # in one transaction, so that other gateways never wait long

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
        self._thread = ThreadPoolExecutor(1, "store")  # the only one to touch the connection
        self._connection: sqlite3.Connection | None = None
        self._sweeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._sweeper = asyncio.create_task(self._keep_sweeping())
        await self._run(lambda db: None)

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM records WHERE key = ? AND expires > ?"
        rows = await self._run(lambda db: db.execute(query, (key, time.time())).fetchall())
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes, seconds: float) -> None:
        await self._change(
            "REPLACE INTO records VALUES (?, ?, ?)", key, time.time() + seconds, value
        )

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        query = (
            "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
            "SET expires = excluded.expires, value = excluded.value WHERE expires <= ?"
        )
        now = time.time()
        return await self._change(query, key, now + seconds, value, now)

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        query = "UPDATE records SET value = ? WHERE key = ? AND expires > ? AND value = ?"
        return await self._change(query, new, key, time.time(), old)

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
        soonest = (
            "DELETE FROM records WHERE rowid IN "
            f"(SELECT rowid FROM records WHERE expires <= ? ORDER BY expires LIMIT {SWEEP_ROWS})"
        )
        while await self._change(soonest, time.time()):
            pass
        horizon = time.time() + FOR_GOOD / 2
        while await self._run(_size) > self._max_bytes and await self._change(soonest, horizon):
            pass

    async def _keep_sweeping(self) -> None:
        while True:
            with contextlib.suppress(StoreDownError):
                await self.sweep()
            await asyncio.sleep(SWEEP_INTERVAL)

    async def _change(self, query: str, *values: object) -> bool:
        return await self._run(lambda db: db.execute(query, values).rowcount > 0)

    async def _run(self, action: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            try:
                if self._connection is None:
                    self._connection = _connect(self._path)
                return action(self._connection)
            except (sqlite3.Error, OSError) as error:
                self._disconnect()
                raise StoreDownError(f"{self._path}: {error}") from error

        try:
            # Without this, the calls queued behind a locked file would each wait for it in turn.
            async with asyncio.timeout(2 * PATIENCE):
                return await asyncio.wrap_future(self._thread.submit(run))
        except TimeoutError:
            raise StoreDownError(f"{self._path} is busy") from None

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _size(db: sqlite3.Connection) -> int:
    return _pragma(db, "page_count") * _pragma(db, "page_size")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        # Gateways start together, and SQLite does not wait for the lock that entering WAL needs.
        folder = os.open(path.parent, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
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
