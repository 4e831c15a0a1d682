"""The transport that works everywhere: a chunk is the pages' bytes, on the socket itself."""

import asyncio

import numpy as np
from torch import Tensor

from trunkline.workers.features.kv_transfer.messages import Offer
from trunkline.workers.features.kv_transfer.transport import TransferError, finish
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.scheduler.plan import Ints

CHUNK_BYTES = 8 * 2**20
LANES = 8  # one connection is encrypted by one thread, which is slower than any network


class InlineTransport:
    name = "tcp"

    def __init__(self, mover: PageMover) -> None:
        self._mover = mover
        self._chunk_pages = max(CHUNK_BYTES // mover.page_bytes, 1)
        self._buffers: asyncio.LifoQueue[Tensor] | None = None

    def source(self) -> "InlineSource":
        return InlineSource(self._mover, self._chunk_pages)

    def sink(self, offer: Offer) -> "InlineSink":
        if offer.chunk_pages > self._chunk_pages:
            raise TransferError("its chunks are too large")
        if self._buffers is None:
            try:
                buffer = self._mover.host_buffer(LANES * self._chunk_pages)
            except MemoryError as error:
                raise TransferError(f"host memory for it cannot be had ({error})") from error
            self._buffers = asyncio.LifoQueue()
            for staging in buffer.chunk(LANES):
                self._buffers.put_nowait(staging)
        return InlineSink(self._mover, self._buffers)


class InlineSource:
    slots = 4 * LANES

    def __init__(self, mover: PageMover, chunk_pages: int) -> None:
        # On each lane, one chunk is encrypted while the one before is decrypted.
        self.offer = Offer(chunk_pages, depth=2 * LANES)
        self._mover = mover
        self._buffers = mover.host_buffer(self.slots * chunk_pages).chunk(self.slots)

    async def pack(self, pages: Ints, slot: int) -> memoryview:
        rows = self._buffers[slot][: len(pages)]
        await finish(self._mover.gather(pages, rows))
        return rows.numpy().reshape(-1).data


class InlineSink:
    lanes = LANES

    def __init__(self, mover: PageMover, buffers: asyncio.LifoQueue[Tensor]) -> None:
        self._mover = mover
        self._buffers = buffers  # pinned: a copy from other memory would hold the driver up

    async def unpack(self, chunk: memoryview, pages: Ints) -> None:
        if chunk.nbytes != (size := len(pages) * self._mover.page_bytes):
            raise TransferError(f"a chunk has {chunk.nbytes} bytes instead of {size}")
        staging = await self._buffers.get()
        try:
            staging.numpy().reshape(-1)[:size] = np.frombuffer(chunk, np.uint8)
            await finish(self._mover.scatter(pages, staging))
        finally:
            self._buffers.put_nowait(staging)

    def close(self) -> None:
        pass
