"""Copies KV pages out of a rank's cache and back, beside the steps rather than between them."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.device.memory import host_buffer
from trunkline.workers.device.streams import Event, Stream, launched
from trunkline.workers.device.transfer import upload
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.scheduler.plan import Ints

STAGING_BYTES = 64 * 2**20  # about a millisecond of PCIe


class PageMover:
    """A buffer is uint8 [slots, page_bytes], on a GPU or from `host_buffer`.

    Copies run in the order of the calls, each after the steps launched before it. On a GPU a
    kernel gathers pages into a small staging buffer, and a copy engine takes them from there, so
    that no multiprocessor waits for PCIe. Call from one thread; only on the step loop's does
    it know the steps.
    """

    def __init__(self, cache: KVCache) -> None:
        self.device = cache.device
        self.page_bytes = cache.layout.page_bytes
        self._cache = cache
        ends = [0, *accumulate(len(run) * run.shape[2] for run in cache.runs)]
        self._columns = [slice(start, end) for start, end in pairwise(ends)]
        shape = max(STAGING_BYTES // self.page_bytes, 1), self.page_bytes
        self._staging = torch.empty(shape, dtype=torch.uint8, device=self.device)
        self._stream = Stream(self.device, urgent=True)
        unused = upload(np.zeros(1, np.int32), self.device)  # page 0; this compiles the kernels
        for gather in (True, False):
            self._move(self._staging[:1], unused, 0, gather=gather)
        launched(self.device).wait()  # later copies may come from another thread's stream

    def host_buffer(self, slots: int) -> Tensor:
        """Raises MemoryError."""
        return host_buffer(slots, self.page_bytes, self.device)

    def gather(self, pages: Ints, buffer: Tensor, slots: Ints | None = None) -> Event:
        """Copy `pages` to these rows of `buffer`, by default its first."""
        with self._stream.fork():
            for index, first, staged, runs in self._batches(pages, slots):
                self._move(staged, index, first, gather=True)
                for run, slot in runs:
                    buffer[slot : slot + len(run)].copy_(run, non_blocking=True)
        return self.launched()

    def scatter(self, pages: Ints, buffer: Tensor, slots: Ints | None = None) -> Event:
        """Fill `pages` from these rows of `buffer`, by default its first."""
        with self._stream.fork():
            for index, first, staged, runs in self._batches(pages, slots):
                for run, slot in runs:
                    run.copy_(buffer[slot : slot + len(run)], non_blocking=True)
                self._move(staged, index, first, gather=False)
        return self.launched()

    def launched(self) -> Event:
        """All copies so far."""
        return self._stream.launched()

    def _batches(
        self, pages: Ints, slots: Ints | None
    ) -> Iterator[tuple[Tensor, int, Tensor, list[tuple[Tensor, int]]]]:
        """Stagefuls: all pages, where these begin, their rows, and each run with its first slot."""
        if not len(pages):
            return
        if slots is None:
            slots = np.arange(len(pages), dtype=np.int32)
        order = slots.argsort()  # neighbouring slots travel in one copy
        index, slots = upload(pages[order], self.device), slots[order]
        for first in range(0, len(slots), len(self._staging)):
            batch = slots[first : first + len(self._staging)]
            cuts = [0, *(np.flatnonzero(np.diff(batch) != 1) + 1).tolist(), len(batch)]
            runs = [(self._staging[start:end], batch.item(start)) for start, end in pairwise(cuts)]
            yield index, first, self._staging[: len(batch)], runs

    def _move(self, staged: Tensor, index: Tensor, first: int, *, gather: bool) -> None:
        for run, columns in zip(self._cache.runs, self._columns, strict=True):
            self._cache.operators.move(run, staged[:, columns], index, first, gather=gather)
