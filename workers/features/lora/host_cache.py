"""The adapters in host memory. Each rank reads its own share on a thread, when rank 0 says so."""

import logging
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeAlias

from trunkline.protocol.adapters import Adapter
from trunkline.shared.adapters import AdapterError, refusal
from trunkline.shared.child import StartupError
from trunkline.workers.features.lora.pool import LoRAPool, Staged
from trunkline.workers.features.lora.reader import StaleError, read_factors
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.parallel.tasks import RankTasks

log = logging.getLogger(__name__)

_Read: TypeAlias = Future[dict[int, Staged]]


class LoRAHostCache:
    def __init__(self, lora_pool: LoRAPool, capacity: int, rpc: RankRPC) -> None:
        self.capacity = capacity
        self._pool = lora_pool
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._reads: dict[bytes, _Read] = {}  # least recently used first
        self._everywhere: set[bytes] = set()  # known to be read on every rank
        self._own: dict[bytes, Adapter] = {}  # a Hub adapter's folder differs from host to host
        self._tasks = RankTasks(rpc, Adapter, self._read, lambda read: not read.exception())
        self._forget_on_all = rpc.on_every_rank(bytes, self._forget)
        self._place_on_all = rpc.on_every_rank(tuple[bytes, int], self._place)

    def preload(self, adapters: Sequence[Adapter]) -> None:
        """On every rank, at the start. Files that changed later must not prevent a restart."""
        for adapter in adapters:
            self._own[adapter.digest] = adapter
            try:
                self._read(adapter).result()
            except StaleError as error:
                log.warning("%s", refusal(adapter.name, error))
                self._forget(adapter.digest)
            except AdapterError as error:
                raise StartupError(refusal(adapter.name, error)) from None
            if len(self._reads) > self.capacity:
                self._forget(adapter.digest)

    def ready(self, adapter: Adapter, keep: Container[bytes]) -> bool:
        """Whether it can be placed. If not it is being read, or this raises AdapterError.

        `keep` has its digest, and at most `capacity` in all.
        """
        digest = adapter.digest
        if digest in self._everywhere:
            return True
        if digest not in self._tasks:
            if digest not in self._reads and len(self._reads) >= self.capacity:
                self._forget_on_all(next(other for other in self._reads if other not in keep))
            self._tasks.start(digest, adapter)
        if (succeeded := self._tasks.poll(digest)) is None:
            return False
        if not succeeded.all():
            error = self._reads[digest].exception()
            self._forget_on_all(digest)
            raise error or AdapterError("one of a worker's ranks could not read it")
        self._everywhere.add(digest)
        return True

    def place(self, digest: bytes, slot: int) -> None:
        self._place_on_all((digest, slot))

    def touch(self, digest: bytes) -> None:
        if digest in self._reads:
            self._reads[digest] = self._reads.pop(digest)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, adapter: Adapter) -> _Read:
        if adapter.digest not in self._reads:
            self._reads[adapter.digest] = self._thread.submit(self._stage, adapter)
        return self._reads[adapter.digest]

    def _stage(self, adapter: Adapter) -> dict[int, Staged]:
        try:
            if (own := self._own.get(adapter.digest, adapter)) != adapter:
                with suppress(StaleError):  # it may have been loaded again from a new folder
                    return self._pool.stage(read_factors(own))
            return self._pool.stage(read_factors(adapter))
        except AdapterError:
            raise
        except Exception as error:  # as when memory runs out; the worker's other requests go on
            log.exception("Reading the adapter %r failed", adapter.name)
            raise AdapterError("a worker failed to read it; see the server's log") from error

    def _forget(self, digest: bytes) -> None:
        self._everywhere.discard(digest)
        self._tasks.abandon(digest)
        if read := self._reads.pop(digest, None):
            read.cancel()

    def _place(self, order: tuple[bytes, int]) -> None:
        digest, slot = order
        self._pool.place(slot, self._reads[digest].result())
