"""One batch in the store: its record, its copy of the input, and a result for each line.

A result is only ever created, never replaced. So however often a line is run, and by whichever
gateways, it has one.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, get_args

from trunkline.gateway.api.batches.files import Files, is_id, not_found
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.leases import ABANDONED_SECONDS
from trunkline.gateway.store.records import Kind
from trunkline.protocol.batches import Batch, Ending, Entry, Result, Status, StoredBatch

BATCH = Kind("batch", 1, StoredBatch, pinned=True, listed=True)
PART = Kind("batch-part", 1, list[Entry], pinned=True)
RESULT = Kind("batch-result", 1, Result, pinned=True)

ENDED = get_args(Ending)
RUNNING = ("validating", "in_progress")
MAX_WINDOW_SECONDS = 7 * 86400
_AT_ONCE = 16  # calls to the store, which would each wait for a turn of a busy loop


class BatchStore:
    def __init__(self, files: Files, name: str) -> None:
        self.files = files
        self.name = name
        self._records = files.records
        self._tenant = files.tenant
        # What is unfinished is kept through the longest window, and then through an outage.
        self._seconds = MAX_WINDOW_SECONDS + max(self._records.retention, 2 * ABANDONED_SECONDS)

    async def add(self, stored: StoredBatch) -> None:
        await self._records.put(BATCH, self._tenant, self.name, stored, self._seconds)

    async def get(self) -> StoredBatch:
        return await self.update(lambda _: False)

    async def update(self, change: Callable[[StoredBatch], bool]) -> StoredBatch:
        """`change` edits the record in place, and says whether to store that."""
        stored = None
        if is_id(self.name):
            stored = await self._records.update(
                BATCH, self._tenant, self.name, lambda old: old if change(old) else None
            )
        if stored is None:
            raise not_found("batch", self.name)
        return stored

    async def cancel(self) -> Batch:
        def cancel(stored: StoredBatch) -> bool:
            if running := stored.batch.status in RUNNING:
                set_status(stored.batch, "cancelling")
            return running

        batch = (await self.update(cancel)).batch
        if batch.status not in ("cancelling", "cancelled"):
            raise ApiError(f"A batch that is {batch.status} cannot be cancelled.", status=409)
        return batch

    async def claim(self, size: int, *, new: bool = False) -> None:
        await self.files.claim(self.name, size, self._seconds, new=new)

    async def add_part(self, index: int, entries: list[Entry]) -> None:
        await self._records.put(PART, self._tenant, f"{self.name}-{index}", entries, self._seconds)

    async def lines(
        self, parts: int, *, fresh: bool = False
    ) -> AsyncIterator[tuple[int, Entry, Result | None]]:
        """Each line's index, entry and result. A `fresh` batch has no results to look for."""
        first = 0
        for part in range(parts):
            entries = await self._records.get(PART, self._tenant, f"{self.name}-{part}")
            if entries is None:
                raise ApiError("The store has lost the batch's requests.", status=500)
            for group in _groups(range(first, first + len(entries))):
                results = [None] * len(group) if fresh else await self._results(group)
                for index, result in zip(group, results, strict=True):
                    yield index, entries[index - first], result
            first += len(entries)

    async def add_result(self, index: int, result: Result) -> None:
        name = f"{self.name}-{index}"
        await self._records.create(RESULT, self._tenant, name, result, self._seconds)

    async def clean_up(self, parts: int, lines: int) -> None:
        """Once it has ended, only its record and its files stay."""
        await self._records.keep(BATCH, self._tenant, self.name, self._records.retention)
        await self.files.delete(self.name)  # its claim
        await self._delete(PART, parts)
        await self._delete(RESULT, lines)

    async def _results(self, indices: range) -> Sequence[Result | None]:
        get = partial(self._records.get, RESULT, self._tenant)
        return await asyncio.gather(*(get(f"{self.name}-{index}") for index in indices))

    async def _delete(self, kind: Kind[Any], count: int) -> None:
        delete = partial(self._records.delete, kind, self._tenant)
        for group in _groups(range(count)):
            await asyncio.gather(*(delete(f"{self.name}-{index}") for index in group))


def _groups(indices: range) -> Iterator[range]:
    return (indices[start : start + _AT_ONCE] for start in range(0, len(indices), _AT_ONCE))


def set_status(batch: Batch, status: Status) -> None:
    batch.status = status
    setattr(batch, f"{status}_at", int(time.time()))
