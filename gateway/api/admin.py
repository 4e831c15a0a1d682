"""The admin routes that list, add, remove and drain workers.

Additions and removals are kept in the store, which every gateway reads once a second. A drain is
a command to the worker, which tells every gateway itself.
"""

import asyncio
import logging
from collections.abc import Callable

import msgspec
from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.discovery import REFRESH_INTERVAL, WorkerOverrides
from trunkline.gateway.pool.pool import Pool, WorkerStatus
from trunkline.gateway.store.records import Kind, Records
from trunkline.shared.transport.addresses import Address, parse_address

OVERRIDES = Kind("workers", 1, WorkerOverrides)
MAX_OVERRIDES = 4096

log = logging.getLogger(__name__)


class WorkerUrl(msgspec.Struct):
    url: str


class WorkerList(msgspec.Struct):
    workers: list[WorkerStatus]
    added: tuple[str, ...]
    removed: tuple[str, ...]


class Admin:
    def __init__(self, pool: Pool, records: Records, deployment: str) -> None:
        self._pool = pool
        self._records = records
        self._name = deployment
        self._lock = asyncio.Lock()  # so that a slow read cannot undo a later change
        self._follower: asyncio.Task[None] | None = None
        self._trouble = ""

    def routes(self) -> list[Route]:
        return [
            route("/admin/workers", self._list, ("GET",)),
            route("/admin/workers/add", self._add),
            route("/admin/workers/remove", self._remove),
            route("/admin/workers/drain", self._drain),
        ]

    async def start(self) -> None:
        """Call it before the pool starts, so that a removed worker gets no request."""
        await self._refresh()
        self._follower = asyncio.create_task(self._follow())

    def close(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def _list(self, exchange: Exchange) -> None:
        await self._refresh()
        await self._reply(exchange)

    async def _add(self, exchange: Exchange) -> None:
        address = await _read_address(exchange, self._pool.check_url)
        if address.scheme == "file":
            raise ApiError("A file of workers can only be named in --worker-urls.", param="url")
        url = str(address)

        def add(old: WorkerOverrides) -> WorkerOverrides:
            new = WorkerOverrides(old.added, _without(old.removed, url))
            if self._pool.discovery.lists(address, new):
                return new
            return WorkerOverrides((*new.added, url), new.removed)

        await self._change(add)
        await self._reply(exchange)

    async def _remove(self, exchange: Exchange) -> None:
        address = await _read_address(exchange, parse_address)
        url = str(address)

        def remove(old: WorkerOverrides) -> WorkerOverrides:
            new = WorkerOverrides(_without(old.added, url), old.removed)
            if self._pool.discovery.lists(address, new):
                return WorkerOverrides(new.added, (*new.removed, url))
            if new == old and url not in old.removed:
                raise _not_found(f"{url} is not on the list of workers.")
            return new

        await self._change(remove)
        await self._reply(exchange)

    async def _drain(self, exchange: Exchange) -> None:
        address = await _read_address(exchange, parse_address)
        if not self._pool.drain(address):
            raise _not_found(f"No connected worker has the URL {address}.")
        await self._reply(exchange, status=202)

    async def _reply(self, exchange: Exchange, status: int = 200) -> None:
        overrides = self._pool.discovery.overrides
        body = WorkerList(self._pool.workers(), overrides.added, overrides.removed)
        await exchange.reply(msgspec.to_builtins(body), status)

    async def _change(self, change: Callable[[WorkerOverrides], WorkerOverrides]) -> None:
        def bounded(old: WorkerOverrides) -> WorkerOverrides:
            new = change(old)
            if len(new.added) + len(new.removed) > MAX_OVERRIDES:
                raise ApiError(f"At most {MAX_OVERRIDES} URLs can be added or removed.")
            return new

        async with self._lock:
            await self._records.create(OVERRIDES, "", self._name, self._pool.discovery.overrides)
            stored = await self._records.update(OVERRIDES, "", self._name, bounded)
            self._pool.discovery.set_overrides(stored or WorkerOverrides())

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_INTERVAL)
            await self._refresh()

    async def _refresh(self) -> None:
        async with self._lock:
            try:
                stored = await self._records.get(OVERRIDES, "", self._name)
                # A store that has lost its data must not take working workers away.
                if stored is not None and stored != self._pool.discovery.overrides:
                    self._pool.discovery.set_overrides(stored)
                self._trouble = ""
            except (ApiError, ValueError) as error:
                if str(error) != self._trouble:
                    log.warning("Cannot read the added and removed workers: %s", error)
                self._trouble = str(error)


async def _read_address(exchange: Exchange, parse: Callable[[str], Address]) -> Address:
    url = (await exchange.json()).get("url")
    if not isinstance(url, str):
        raise ApiError('The body must be like {"url": "tcp://10.0.0.5:30000"}.', param="url")
    try:
        return parse(url)
    except ValueError as error:
        raise ApiError(f"{error}.", param="url") from error


def _without(urls: tuple[str, ...], url: str) -> tuple[str, ...]:
    return tuple(other for other in urls if other != url)


def _not_found(message: str) -> ApiError:
    return ApiError(message, status=404, param="url", code="worker_not_found")
