"""Keeps every gateway's catalog alike, through one record in the store.

The record has the changes made at run time, and each live gateway's acknowledgement: which
revision it has applied, and which former adapters its requests still use. A change waits for those,
so once it has returned, it holds on every gateway.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from trunkline.gateway.adapters.catalog import Catalog, Listed
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Kind, Records
from trunkline.protocol.adapters import Adapter, Change, GatewayAck, Preloaded, RegistryRecord

RECORD = Kind("adapters", 1, RegistryRecord)
MAX_ADAPTERS = 1024
SYNC_INTERVAL = 0.25  # seconds
LEASE = 10.0  # seconds; no change waits longer for a gateway that has died

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        catalog: Catalog,
        in_use: Callable[[], set[Adapter]],
        preloaded: Preloaded,
        records: Records,
        deployment: str,
    ) -> None:
        self._catalog = catalog
        self._in_use = in_use
        self._started_at = preloaded.at
        self._preloaded = {each.name: Listed(each, preloaded.at) for each in preloaded.adapters}
        self._records = records
        self._key = RECORD, "", deployment
        self._id = secrets.token_hex(8)
        self._record = RegistryRecord()
        self._lock = asyncio.Lock()  # so that a slow read cannot undo a later one
        self._follower: asyncio.Task[None] | None = None
        self._trouble = ""
        catalog.listed = self._preloaded

    async def start(self) -> None:
        await self._try_sync()
        self._follower = asyncio.create_task(self._follow())

    async def close(self) -> None:
        def leave(old: RegistryRecord) -> RegistryRecord:
            return replace(old, gateways={g: p for g, p in old.gateways.items() if g != self._id})

        if self._follower:
            self._follower.cancel()
        with suppress(ApiError):
            await self._records.update(*self._key, leave)

    async def load(self, adapter: Adapter, *, in_place: bool) -> None:
        name = adapter.name

        def add(old: RegistryRecord) -> dict[str, Change]:
            listed = self._listed(old)
            # A script that loads its adapters at each start knows nothing of an earlier run's.
            if name in listed and listed[name].since >= self._started_at and not in_place:
                raise ApiError(
                    f"An adapter named {name!r} is loaded already; unload it, or send "
                    '"load_inplace": true.',
                    param="lora_name",
                )
            if name not in listed and len(listed) >= MAX_ADAPTERS:
                raise ApiError(f"{MAX_ADAPTERS:,} adapters are loaded, the most; unload one.")
            return old.changes | {name: Change(time.time(), adapter.folder, adapter.digest)}

        revision = await self._change(add)
        await self._await_all(lambda gateway: gateway.revision >= revision)

    async def unload(self, name: str) -> None:
        """New requests are refused at once. It returns when those that had started have ended."""

        def remove(old: RegistryRecord) -> dict[str, Change]:
            if name not in self._listed(old):
                message = f"No adapter named {name[:200]!r} is loaded."
                raise ApiError(message, status=404, param="lora_name", code="model_not_found")
            if name in self._preloaded:
                return old.changes | {name: Change(time.time())}
            return {other: change for other, change in old.changes.items() if other != name}

        revision = await self._change(remove)
        await self._await_all(lambda g: g.revision >= revision and name not in g.finishing)

    async def _change(self, edit: Callable[[RegistryRecord], dict[str, Change]]) -> int:
        record = await self._update(
            lambda old: RegistryRecord(old.revision + 1, edit(old), old.gateways)
        )
        return record.revision

    async def _await_all(self, done: Callable[[GatewayAck], bool]) -> None:
        while True:
            gateways = (await self._update(self._apply)).gateways.values()
            if all(done(each) for each in gateways if each.alive_until > time.time()):
                return
            await asyncio.sleep(SYNC_INTERVAL / 4)

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(SYNC_INTERVAL)
            await self._try_sync()

    async def _try_sync(self) -> None:
        try:
            await self._update(self._apply)
            self._trouble = ""
        except ApiError as error:
            if error.message != self._trouble:
                log.warning("Serving the adapters as last read: %s", error)
            self._trouble = error.message

    async def _update(
        self, change: Callable[[RegistryRecord], RegistryRecord | None]
    ) -> RegistryRecord:
        async with self._lock:
            while (record := await self._records.update(*self._key, change)) is None:
                # A store that has lost its data must not take working adapters away.
                await self._records.create(*self._key, self._record)
            return record

    def _apply(self, record: RegistryRecord) -> RegistryRecord | None:
        """Serve what it lists. Returns it with this gateway's ack, if that needs renewing."""
        if record.changes != self._record.changes:
            self._catalog.listed = self._listed(record)
        self._record = record
        former = self._in_use() - {each.adapter for each in self._catalog.listed.values()}
        now = time.time()
        ack = GatewayAck(now + LEASE, record.revision, tuple(sorted({a.name for a in former})))
        last = record.gateways.get(self._id, GatewayAck(0, 0))
        if last.alive_until > now + 2 * LEASE / 3 and replace(last, alive_until=now + LEASE) == ack:
            return None
        alive = {name: each for name, each in record.gateways.items() if each.alive_until > now}
        return replace(record, gateways=alive | {self._id: ack})

    def _listed(self, record: RegistryRecord) -> dict[str, Listed]:
        """The flags count as a load at the command's start, and of two loads the later wins."""
        listed = dict(self._preloaded)
        for name, change in record.changes.items():
            if name in self._preloaded and change.at < self._started_at:
                continue
            if change.folder:
                listed[name] = Listed(Adapter(name, change.folder, change.digest), change.at)
            else:
                listed.pop(name, None)
        return listed
