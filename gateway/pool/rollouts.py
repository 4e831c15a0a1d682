"""Changes every worker's weights, pauses them or puts them to sleep, one change at a time."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.pool.worker_client import LOST, State, WorkerClient
from trunkline.protocol.rollouts import (
    MEMORIES,
    Action,
    Broadcast,
    Check,
    CheckSleep,
    Done,
    Folder,
    Hold,
    Join,
    Leave,
    Lock,
    Memory,
    Origin,
    PauseMode,
    Unlock,
    Write,
)
from trunkline.protocol.wire import HEARTBEAT_INTERVAL

CONNECT_SECONDS = 3.0


class Rollouts:
    """No call may be cancelled. Each raises ApiError, or returns when all workers have changed."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._turn = asyncio.Lock()
        self._locked: dict[WorkerClient, int] = {}  # with the count of its connections then

    async def count_ranks(self) -> int:
        """A worker that has just started gets a moment to connect, or it would miss the group."""
        for _ in range(int(CONNECT_SECONDS / HEARTBEAT_INTERVAL)):
            if any(worker.state == State.CONNECTING for worker in self._pool.workers()):
                await asyncio.sleep(HEARTBEAT_INTERVAL)
        return sum(map(_ranks, self._workers()))

    async def update(
        self, origin: Origin, version: str | None, mode: PauseMode, *, pause: bool = False
    ) -> dict[str, str]:
        """Returns why any worker is left without the new weights, by its URL."""
        async with self._lock():
            workers, checked = [*self._locked], {}
            try:
                if "weights" in self._pool.state.asleep:
                    message = 'The weights are asleep; wake them first, with the tag "weights".'
                    raise ApiError(message, status=409)
                checked = await self._order(Check(origin))
                await self._write(origin, _succeed(checked), version, mode, pause)
            except ApiError as error:
                if isinstance(origin, Broadcast):  # its next broadcast would be taken for another
                    await self._order(Leave(origin.group))
                if (state := self._pool.state).halted:
                    owed = _names(origin).difference(*(done.unknown for done in checked.values()))
                    self._change(failure=error.message, unsent=state.unsent | owed)
                raise
        return {
            worker.url: worker.outdated or worker.reason
            for worker in workers
            if worker.outdated or not worker.connected
        }

    async def start_update(self) -> None:
        async with self._lock():
            await self._order(Hold("wait"))
            self._change(updating=True)

    async def finish_update(self, version: str | None) -> None:
        async with self._lock():
            self._reopen(updating=False, version=version or self._pool.state.version)

    async def name_version(self, version: str) -> None:
        async with self._lock():
            self._change(version=version)

    async def pause(self, mode: PauseMode) -> None:
        async with self._lock():
            await self._order(Hold(mode))
            self._change(paused=True)

    async def resume(self) -> None:
        async with self._lock():
            self._reopen(paused=False)

    async def sleep(self, memories: Sequence[Memory], mode: PauseMode) -> None:
        async with self._lock():
            asleep = tuple(
                each for each in MEMORIES if each in (*memories, *self._pool.state.asleep)
            )
            _succeed(await self._order(CheckSleep(asleep)))
            await self._order(Hold(mode))
            self._change(asleep=asleep)

    async def wake(self, memories: Sequence[Memory]) -> None:
        async with self._lock():
            asleep = tuple(each for each in self._pool.state.asleep if each not in memories)
            _succeed(await self._order(CheckSleep(asleep)), status=409)
            self._reopen(asleep=asleep)

    async def join(self, join: Join) -> None:
        """Workers take ranks from `first_rank` on, in the order of their URLs."""
        await self.count_ranks()  # the trainer may have asked another gateway
        async with self._lock():
            firsts, end = {}, join.first_rank
            for worker in sorted(self._locked, key=lambda worker: worker.url):
                firsts[worker], end = end, end + _ranks(worker)
            if end > join.size:
                raise ApiError(
                    f"The pool's {end - join.first_rank} ranks, from `rank_offset` on, need a "
                    f"`world_size` of at least {end}.",
                    param="world_size",
                )
            _succeed(await self._order(lambda worker: replace(join, first_rank=firsts[worker])))

    async def leave(self, group: str) -> None:
        async with self._lock():
            await self._order(Leave(group))

    async def _write(
        self, origin: Origin, checked: list[Done], version: str | None, mode: PauseMode, pause: bool
    ) -> None:
        old = self._pool.state
        unsent = frozenset[str]() if isinstance(origin, Folder) else old.unsent - _names(origin)
        new = replace(
            old,
            changes=old.changes + 1,
            updates=old.updates + 1,
            version=version or "",
            paused=old.paused or pause,
            failure=old.failure if unsent else "",
            unsent=unsent,
        )
        if isinstance(origin, Folder):
            fingerprint, *others = {done.fingerprint for done in checked}
            if others:
                raise ApiError(f"Workers find different weights in {origin.path}.")
            new = replace(
                new, fingerprint=fingerprint, folder=origin.path, updating=False, partial=False
            )
        else:
            new = replace(
                new, fingerprint=secrets.token_hex(16), folder="", partial=bool(old.halted)
            )
        await self._order(Hold(mode))
        written = await self._order(Write(origin, old.fingerprint, new))
        if all(done.error for done in written.values()):
            _succeed(written, status=500)
        self._pool.follow(new)  # whoever failed loads the folder, or stays out

    def _reopen(self, **changes: object) -> None:
        new = replace(self._pool.state, **changes)
        if new.halted:
            self._change(**changes)
        elif new.partial and new.failure:
            example = f", such as {min(new.unsent)}" if new.unsent else ""
            raise ApiError(
                "The weights are half updated, since one call failed and others wrote. Send its "
                f"tensors again{example}, or update from a folder. It failed with: {new.failure}",
                status=409,
            )
        else:
            self._change(**changes, partial=False, failure="", unsent=frozenset())

    def _change(self, **changes: object) -> None:
        old = self._pool.state
        self._pool.follow(replace(old, changes=old.changes + 1, **changes))

    def _workers(self) -> list[WorkerClient]:
        if not (workers := self._pool.members()):
            raise ApiError("No worker is up.", status=503, code="no_worker")
        for worker in workers:
            if worker.info and worker.info.pooling:
                raise ApiError("A pooling model cannot be updated, paused or put to sleep.")
            if not _ranks(worker):
                message = f"The release of worker {worker.url} cannot do this; upgrade it first."
                raise ApiError(message, status=409)
        return workers

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        """Every gateway asks in the same order, so none waits for one that waits for it."""
        async with self._turn:
            workers, self._locked = self._workers(), {}
            try:
                for worker in sorted(workers, key=lambda worker: worker.worker_id or ""):
                    done = await worker.order(Lock())
                    if not done.error:
                        self._locked[worker] = worker.connections
                    elif done.error != LOST:
                        raise ApiError(f"Worker {worker.url}: {done.error}.", status=409)
                if not self._locked:
                    _succeed({})
                yield
            finally:
                unlocked = await self._order(Unlock())
            _succeed(unlocked, status=500)

    async def _order(
        self, action: Action | Callable[[WorkerClient], Action]
    ) -> dict[WorkerClient, Done]:
        """The answers of the workers that are still there."""
        orders = {
            worker: worker.order(action(worker) if callable(action) else action)
            for worker, connections in self._locked.items()
            if worker.connections == connections  # a lock ends with its connection
        }
        answers = {worker: await done for worker, done in orders.items()}
        return {worker: done for worker, done in answers.items() if done.error != LOST}


def _ranks(worker: WorkerClient) -> int:
    return worker.info.rollout.ranks if worker.info and worker.info.rollout else 0


def _names(origin: Origin) -> frozenset[str]:
    return frozenset(() if isinstance(origin, Folder) else (info.name for info in origin.tensors))


def _succeed(answers: dict[WorkerClient, Done], status: int = 400) -> list[Done]:
    if not answers:
        raise ApiError("Every worker was lost meanwhile.", status=503, code="no_worker")
    for worker, done in answers.items():
        if done.error:
            raise ApiError(f"{done.error}. (Worker {worker.url})", status=status)
    return [*answers.values()]
