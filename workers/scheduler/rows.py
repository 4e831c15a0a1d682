"""The running requests, one row each, in arrays so that a step needs no Python per request."""

import numpy as np

from protocol.sampling import MAX_STOP_TOKEN_IDS
from shared.pages import PAGE_BYTES, PAGE_SIZE, PrefixHash
from workers.scheduler.pages import NO_PAGE, PagePool
from workers.scheduler.plan import Ints
from workers.scheduler.request import NO_ROW, Request


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Rows:
    """A row's counts, all in tokens from the start of the prompt:

    confirmed  read by the host
    known      confirmed, plus those drawn by steps still in flight
    computed   whose K and V some planned step writes
    limit      the prompt and the longest answer
    """

    def __init__(self, count: int, context_length: int, pool: PagePool) -> None:
        self._pool = pool
        self.free = list(range(count - 1, -1, -1))
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.epoch = np.zeros(count, np.int32)  # changes when a row is vacated
        self.confirmed = np.zeros(count, np.int32)
        self.known = np.zeros(count, np.int32)
        self.computed = np.zeros(count, np.int32)
        self.limit = np.zeros(count, np.int32)
        self.tokens = np.zeros((count, context_length), np.int32)
        self.stops = np.zeros((count, MAX_STOP_TOKEN_IDS), np.int32)
        self.page_table = np.zeros((count, pages_for(context_length)), np.int32)
        self.page_count = np.zeros(count, np.int32)
        self.published = np.zeros(count, np.int32)  # leading pages that are the cache's
        self._hashes: dict[int, PrefixHash] = {}  # at the end of the published pages
        self._edits: list[Ints] = []  # flat indices into the page table

    def occupy(self, request: Request, shared: Ints, state: PrefixHash) -> int:
        """Give `request` a row, the cached pages `shared`, and new pages for its other tokens."""
        row = request.row = self.free.pop()
        self.requests[row] = request
        job, length = request.job, len(request.tokens)
        self.tokens[row, :length] = request.tokens
        self.confirmed[row] = self.known[row] = length
        self.computed[row] = len(shared) * PAGE_SIZE
        self.limit[row] = job.prompt_length + job.sampling.max_tokens
        stops = job.sampling.stop_token_ids
        self.stops[row] = -1
        self.stops[row, : len(stops)] = stops

        count = pages_for(length)
        self._pool.hold(shared)
        self.page_table[row, : len(shared)] = shared
        self.page_table[row, len(shared) : count] = self._pool.allocate(count - len(shared))
        self.page_count[row], self.published[row] = count, len(shared)
        self._hashes[row] = state
        self._edited(row, 0, count)
        return row

    def vacate(self, row: int) -> Request:
        request = self.requests.pop(row)
        request.row = NO_ROW
        self._pool.release(self.page_table[row, : self.page_count[row]])
        del self._hashes[row]
        self.epoch[row] += 1
        self.free.append(row)
        return request

    def grow(self, rows: Ints) -> None:
        """Add one page to each of `rows`."""
        index = self.page_count[rows]
        self.page_table[rows, index] = self._pool.allocate(len(rows))
        self.page_count[rows] = index + 1
        self._edits.append(rows * np.int32(self.page_table.shape[1]) + index)

    def publish(self, row: int, end: int) -> None:
        """Offer the cache the row's full pages among its first `end` tokens.

        Where the cache already has a twin, the row takes that and frees its own, unless the step
        being planned still writes its own; then it tries again later.
        """
        first, last = int(self.published[row]), end // PAGE_SIZE
        if first >= last:
            return
        table, state = self.page_table[row], self._hashes[row]
        packed = self.tokens[row, first * PAGE_SIZE : last * PAGE_SIZE].tobytes()
        parent = int(table[first - 1]) if first else NO_PAGE
        index = first
        for page in table[first:last].tolist():
            content = packed[(index - first) * PAGE_BYTES : (index - first + 1) * PAGE_BYTES]
            ahead = state.copy()
            ahead.update(content)
            kept = self._pool.publish(page, parent, ahead.digest(), content)
            if kept != page:
                if (index + 1) * PAGE_SIZE > self.computed[row]:
                    break
                self._pool.release(table[index : index + 1])
                table[index] = kept
                self._pool.hold(table[index : index + 1])
                self._edited(row, index, index + 1)
            state, parent, index = ahead, kept, index + 1
        self._hashes[row], self.published[row] = state, index

    def take_edits(self) -> Ints:
        """The page table's cells changed since the last call: [3, edits] row, index, page."""
        if not self._edits:
            return np.empty((3, 0), np.int32)
        cells = np.concatenate(self._edits)
        self._edits.clear()
        return np.stack([*np.divmod(cells, self.page_table.shape[1]), self.page_table.take(cells)])

    def _edited(self, row: int, first: int, last: int) -> None:
        base = row * self.page_table.shape[1]
        self._edits.append(np.arange(base + first, base + last, dtype=np.int32))
