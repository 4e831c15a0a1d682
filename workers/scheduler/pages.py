"""The pool of KV pages, and the prefix cache over it."""

import numpy as np

from shared.pages import PAGE_BYTES, PAGE_SIZE, PrefixHash, prefix_hash
from workers.scheduler.plan import Ints

NO_PAGE = 0  # never handed out, so padding tokens can write there


class PagePool:
    """Each page is free, held by requests, or cached and held by none.

    A request holds all the pages of its prefix and lets the deepest go first. A cached page's
    parent is therefore cached too, which is what lets `match` bisect.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self.available = self.capacity  # free, or cached and held by none
        self._free = list(range(pages - 1, NO_PAGE, -1))
        self._holders = np.zeros(pages, np.int32)
        self._cached = np.zeros(pages, np.bool_)
        self._released_at = np.zeros(pages, np.int64)
        self._clock = 0

        self._by_digest: dict[bytes, int] = {}
        self._digest = [b""] * pages
        self._parent = [NO_PAGE] * pages
        self._content = [b""] * pages  # the page's packed tokens
        self._newest_child = [NO_PAGE] * pages
        self._unsettled: list[int] = []

    @property
    def idle_cached(self) -> int:
        return self.available - len(self._free)

    def allocate(self, count: int) -> Ints:
        """Take `count <= available` pages, evicting the least recently used if need be."""
        if count > len(self._free):
            # Choosing victims scans the pool, so take a batch.
            self.evict(max(count - len(self._free), self.capacity // 128))
        keep = len(self._free) - count
        pages = np.array(self._free[keep:][::-1], np.int32)
        del self._free[keep:]
        self._holders[pages] = 1
        self.available -= count
        return pages

    def cost_of_holding(self, pages: Ints) -> int:
        return len(pages) - int(np.count_nonzero(self._holders[pages]))

    def hold(self, pages: Ints) -> None:
        self.available -= self.cost_of_holding(pages)
        self._holders[pages] += 1

    def release(self, pages: Ints) -> None:
        """Let go of a request's pages, given in the order of its tokens."""
        holders = self._holders[pages] - 1
        self._holders[pages] = holders
        self._released_at[pages] = np.arange(self._clock + len(pages), self._clock, -1)
        self._clock += len(pages)
        idle = pages[holders == 0]
        self.available += len(idle)
        self._free += idle[~self._cached[idle]].tolist()

    def evict(self, count: int) -> None:
        """Free up to `count` cached pages that no request holds, oldest first."""
        victims = np.flatnonzero(self._cached & (self._holders == 0))
        if count < len(victims):
            victims = victims[np.argpartition(self._released_at[victims], count)[:count]]
        self._cached[victims] = False
        for page in victims.tolist():
            del self._by_digest[self._digest[page]]
            self._parent[page] = NO_PAGE
            self._free.append(page)

    def match(self, tokens: Ints, salt: bytes) -> tuple[Ints, PrefixHash]:
        """The longest run of cached pages that `tokens` begins with, and the hash at its end."""
        packed = tokens.data.cast("B")
        state, deepest = prefix_hash(salt), NO_PAGE
        low, high = 0, len(tokens) // PAGE_SIZE
        while low < high:
            middle = (low + high + 1) // 2
            probe = state.copy()
            probe.update(packed[low * PAGE_BYTES : middle * PAGE_BYTES])
            page = self._by_digest.get(probe.digest())
            if page is None:
                high = middle - 1
            else:
                low, state, deepest = middle, probe, page
        chain = []
        while deepest != NO_PAGE:
            chain.append(deepest)
            deepest = self._parent[deepest]
        return np.array(chain[::-1], np.int32), state

    def match_part(self, parent: int, tokens: Ints) -> tuple[int, int]:
        """A cached page after `parent`, and how many of `tokens` it begins with.

        A shared prompt seldom ends on a page's border. Its last tokens open every page that
        follows, so looking at the newest one is enough.
        """
        page = self._newest_child[parent]
        if self._parent[page] != parent or page in self._unsettled:
            return NO_PAGE, 0
        ours = tokens[:PAGE_SIZE].tobytes()
        difference = int.from_bytes(ours) ^ int.from_bytes(self._content[page][: len(ours)])
        return page, (8 * len(ours) - difference.bit_length()) // 32

    def publish(self, page: int, parent: int, digest: bytes, content: bytes) -> int:
        """Offer a full page to the cache. Returns the cache's page, which may be an earlier twin."""
        kept = self._by_digest.setdefault(digest, page)
        if kept == page:
            self._cached[page] = True
            self._digest[page], self._parent[page], self._content[page] = digest, parent, content
            self._unsettled.append(page)
        return kept

    def settle(self) -> None:
        """Begin a step: pages published so far are written by the time that it copies pages."""
        for page in self._unsettled:
            self._newest_child[self._parent[page]] = page
        self._unsettled.clear()

    def audit(self) -> None:
        """With no request running, every page must be free or cached, and not both."""
        free = np.bincount(np.array(self._free, np.int64), minlength=len(self._cached))
        if (
            self._holders.any()
            or self.available != self.capacity
            or (free + self._cached != 1)[1:].any()
            or len(self._by_digest) != np.count_nonzero(self._cached)
        ):
            raise RuntimeError("the KV pool lost count of its pages")
