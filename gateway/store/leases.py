"""Work that no connection waits for, and that outlives its gateway.

A lease in the store says that some work is unfinished. The gateway that does the work renews the
lease; once it has run out, another gateway takes it and carries on from what the work has stored.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.interface import FOR_GOOD
from trunkline.gateway.store.records import Kind, Records
from trunkline.protocol.stored import Lease

LEASE = Kind("lease", 1, Lease, pinned=True, listed=True)
TRANSIENT = (429, 503)  # the statuses of errors that are worth waiting out
ABANDONED_SECONDS = 86400  # then a gateway of any model may take a lease, to end its work
MAX_CRASHES = 5  # in a row without progress, as when the work is itself what kills gateways
POLL_INTERVAL = 1.0  # seconds
_SURVIVAL_SECONDS = 60  # a holder that lives this long ends a row of crashes too
_RELEASE_SECONDS = 1.0
_MAX_LEASES = 100_000  # in one poll

# Does the rest of the work, however much that is, and cleans up. It may be cancelled anywhere.
# It zeroes the lease's `crashes` when it has stored some progress.
Runner: TypeAlias = Callable[[Lease], Awaitable[None]]

log = logging.getLogger(__name__)


class Leases:
    def __init__(
        self, records: Records, deployment: str, seconds: float, able: Callable[[], bool]
    ) -> None:
        """`able` says whether this gateway could get on with more work now."""
        self._records = records
        self._deployment = deployment
        self._seconds = seconds
        self._able = able
        self._runners: dict[str, Runner] = {}
        self._lengthy: set[str] = set()
        self._held: dict[str, tuple[Lease, asyncio.Task[None]]] = {}
        self._poller: asyncio.Task[None] | None = None

    def register(self, kind: str, runner: Runner, *, lengthy: bool = False) -> None:
        """A gateway that drains does not try to finish `lengthy` work."""
        self._runners[kind] = runner
        if lengthy:
            self._lengthy.add(kind)

    def start(self) -> None:
        self._poller = asyncio.create_task(self._poll())

    async def create(self, kind: str, tenant: str, name: str) -> Lease:
        """Store this before the work's own record, which would otherwise have no way to end."""
        lease = Lease(kind, tenant, name, self._deployment, time.time() + self._seconds)
        await self._records.put(LEASE, "", name, lease, FOR_GOOD)
        return lease

    def hold(self, lease: Lease, first: Runner | None = None) -> asyncio.Task[None]:
        """Do its work: by `first` if that is given, and after a transient error by the runner."""
        task = asyncio.create_task(self._hold(lease, first or self._runners[lease.kind]))
        self._held[lease.name] = lease, task
        task.add_done_callback(lambda _: self._held.pop(lease.name))
        return task

    async def confirm(self, lease: Lease) -> bool:
        """Renew it. False if another gateway has taken it."""
        until = time.time() + self._seconds
        if kept := await self._rewrite(replace(lease, until=until)):
            lease.until = until
        return kept

    async def end(self, lease: Lease) -> None:
        if await self.confirm(lease):
            await self._records.delete(LEASE, "", lease.name)

    def leave(self) -> None:
        """Take no more leases, and hand on the lengthy work."""
        if self._poller:
            self._poller.cancel()
        for lease, task in self._held.values():
            if lease.kind in self._lengthy and not task.cancelling():
                task.cancel()

    async def drain(self) -> None:
        self.leave()
        if tasks := [task for _, task in self._held.values()]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        self._lengthy.update(self._runners)
        await self.drain()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            if self._able():
                with suppress(ApiError):  # the store has logged it
                    for lease in (await self._records.scan(LEASE, "", _MAX_LEASES)).values():
                        if lease.name not in self._held and self._may_take(lease):
                            await self._take(lease)

    def _may_take(self, lease: Lease) -> bool:
        wait = 0 if lease.deployment == self._deployment else ABANDONED_SECONDS
        return lease.kind in self._runners and lease.until + wait < time.time()

    async def _take(self, seen: Lease) -> None:
        crashes = 0 if seen.released else seen.crashes + 1
        failure = seen.failure
        if seen.deployment != self._deployment:
            failure = "No gateway of its model has been up for a day."
        elif crashes >= MAX_CRASHES:
            failure = f"{MAX_CRASHES} gateways in a row failed while running it."
        mine = replace(
            seen,
            until=time.time() + self._seconds,
            attempt=seen.attempt + 1,
            crashes=crashes,
            released=False,
            failure=failure,
        )
        stored = await self._records.update(
            LEASE, "", seen.name, lambda old: mine if old == seen else None
        )
        if stored is not mine:
            return
        if crashes >= 2 * MAX_CRASHES:  # even ending the work fails
            log.error("Giving up on %s", mine.name)
            await self._records.delete(LEASE, "", mine.name)
        else:
            log.info("Taking over %s", mine.name)
            self.hold(mine)

    async def _hold(self, lease: Lease, runner: Runner) -> None:
        work = asyncio.create_task(self._work(lease, runner))
        began = time.monotonic()
        try:
            while not (await asyncio.wait([work], timeout=self._renewal_interval(lease)))[0]:
                if time.monotonic() - began > _SURVIVAL_SECONDS:
                    lease.crashes = 0
                if not await self._still_held(lease):
                    work.cancel()
                    await asyncio.wait([work])  # it may have something to undo
                    return
            if work.exception():  # the lease runs out, which counts as a crash
                log.error("%s failed", lease.name, exc_info=work.exception())
                return
            with suppress(ApiError):  # then its next holder finds nothing left to do
                await self.end(lease)
        except asyncio.CancelledError:
            work.cancel()
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self._rewrite(replace(lease, until=time.time(), released=True))
            raise
        finally:
            work.cancel()

    def _renewal_interval(self, lease: Lease) -> float:
        """After a crash it is short, so that progress is on record before the next one."""
        return min(self._seconds / 4, POLL_INTERVAL) if lease.crashes else self._seconds / 4

    async def _work(self, lease: Lease, runner: Runner) -> None:
        pause = POLL_INTERVAL
        while True:
            try:
                return await runner(lease)
            except ApiError as error:
                if error.status not in TRANSIENT:
                    raise
            runner = self._runners[lease.kind]
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._seconds)

    async def _still_held(self, lease: Lease) -> bool:
        try:
            return await self.confirm(lease)
        except ApiError:
            return time.time() < lease.until

    async def _rewrite(self, lease: Lease) -> bool:
        change = partial(_if_held, lease)
        return await self._records.update(LEASE, "", lease.name, change) is lease


def _if_held(new: Lease, old: Lease) -> Lease | None:
    return new if old.attempt == new.attempt else None
