"""The pool of KV pages, and the prefix cache over it."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Protocol

from trunkline.shared.pages import PAGE_SIZE, PrefixHash
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.salt import Salt

NO_PAGE = 0  # never handed out


class LowerTier(Protocol):
    """Keeps what the pool evicts."""

    def has(self, name: bytes) -> bool: ...

    def save(self, pages: list[int], names: list[bytes]) -> None:
        """These have left the cache, and nothing that overwrites them has been launched yet."""

    def protect(self, pages: Ints) -> None:
        """Make whatever follows the steps launched so far wait until these have been copied."""


class PagePool:
    """A page is free, one request's own, or cached. Cached pages form trees.

    A request holds the last cached page of its prefix, and a held page holds its parent, so a hit
    on a popular prefix costs the same however long that is. Pages are let go deepest first and
    evicted in that order. A cached page's parent is thus always cached, which lets `match` bisect.
    The page of a sliding window has no parent, since it is of use without the pages before it.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self.lower: LowerTier | None = None
        # Told of published pages, once the steps that write them have been launched.
        self.on_settled: Callable[[list[int]], None] | None = None
        self.on_allocated: Callable[[list[int]], None] | None = None
        self._free = list(range(pages - 1, NO_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, oldest first
        self._by_name: dict[bytes, int] = {}
        self._unsettled: dict[int, None] = {}  # in order of publication

        self._holders = [0] * pages
        self._parent = [NO_PAGE] * pages
        self._newest_child = [NO_PAGE] * pages
        self._name = [b""] * pages
        self._content = [b""] * pages  # as `Salt.pack` gives the page

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self, count: int) -> list[int]:
        """Take `count <= available` pages, evicting the least recently used if need be."""
        if count > len(self._free):
            self._free += self._hand_down(count - len(self._free))
        keep = len(self._free) - count
        pages = self._free[keep:]
        del self._free[keep:]
        if self.on_allocated:
            self.on_allocated(pages)
        return pages

    def free(self, pages: list[int]) -> None:
        self._free += pages

    def evict(self, count: int) -> None:
        """Forget the least recently used pages. No lower tier gets them."""
        self._free += self._take_oldest(count)

    def evict_ahead(self, count: int) -> None:
        """Hand pages down before they are needed. They are the last to be allocated."""
        self._free[:0] = self._hand_down(count)[::-1]

    def find(self, name: bytes) -> int:
        """The cached page of this name, or `NO_PAGE`."""
        return self._by_name.get(name, NO_PAGE)

    def name(self, page: int) -> bytes | None:
        """The page's name, if it is cached."""
        name = self._name[page]
        return name if self._by_name.get(name) == page else None

    def names(self, pages: list[int]) -> list[bytes]:
        """Of cached pages."""
        return [*map(self._name.__getitem__, pages)]

    def parent(self, page: int) -> int:
        return self._parent[page]

    def cost_of_holding(self, page: int) -> int:
        """By how much `hold(page)` would lower `available`."""
        cost = 0
        while page != NO_PAGE and not self._holders[page]:
            cost, page = cost + 1, self._parent[page]
        return cost

    def hold(self, page: int) -> None:
        while page != NO_PAGE:
            self._holders[page] += 1
            if self._holders[page] > 1:
                break
            del self._idle[page]
            page = self._parent[page]

    def release(self, page: int) -> None:
        while page != NO_PAGE:
            self._holders[page] -= 1
            if self._holders[page]:
                break
            self._idle[page] = None
            page = self._parent[page]

    def match(self, tokens: Ints, salt: Salt) -> tuple[int, PrefixHash]:
        """The last of the cached pages that `tokens` begins with, and the hash at its end."""
        state, deepest = salt.start(), NO_PAGE
        low, high = 0, len(tokens) // PAGE_SIZE
        while low < high:
            middle = (low + high + 1) // 2
            probe = state.copy()
            probe.update(salt.pack(tokens, low * PAGE_SIZE, middle * PAGE_SIZE))
            page = self._by_name.get(probe.digest())
            if page is None:
                high = middle - 1
            else:
                low, state, deepest = middle, probe, page
        return deepest, state

    def path(self, page: int) -> list[int]:
        """The pages of the prefix that ends with `page`."""
        pages, parent = [], self._parent
        while page != NO_PAGE:
            pages.append(page)
            page = parent[page]
        pages.reverse()
        return pages

    def match_part(self, parent: int, tokens: Ints) -> tuple[int, int]:
        """A cached page after `parent`, and how many of the unmarked `tokens` it begins with.

        A shared prompt seldom ends on a page's border. Its last tokens open every page that
        follows, so looking at the newest one is enough.
        """
        page = self._newest_child[parent]
        if parent == NO_PAGE or self._parent[page] != parent or not self.is_settled(page):
            return NO_PAGE, 0
        ours = tokens[:PAGE_SIZE].tobytes()
        difference = int.from_bytes(ours) ^ int.from_bytes(self._content[page][: len(ours)])
        return page, (8 * len(ours) - difference.bit_length()) // 32

    def is_settled(self, page: int) -> bool:
        """Whether it is a page, and no step that is yet to be launched writes it."""
        return page != NO_PAGE and page not in self._unsettled

    def publish(self, page: int, parent: int, name: bytes, content: bytes) -> int:
        """Give the cache a full page. Returns the cache's: this one, or a twin that replaces it.

        The caller's hold on `parent` moves to that.
        """
        kept = self._by_name.setdefault(name, page)
        if kept == page:
            self._holders[page] = 1
            self._name[page], self._parent[page], self._content[page] = name, parent, content
            self._unsettled[page] = None
        else:
            self.hold(kept)
            self.release(parent)
            self.free([page])
        return kept

    def settle(self) -> None:
        """Begin a step: pages published so far are written by the time that it copies pages."""
        for page in self._unsettled:
            self._newest_child[self._parent[page]] = page
        if self.on_settled and self._unsettled:
            self.on_settled(list(self._unsettled))
        self._unsettled.clear()

    def audit(self) -> None:
        """With no request running, every page must be free or idle, and only once."""
        counted = sorted([*self._free, *self._idle]) == list(range(1, self.capacity + 1))
        if not counted or any(self._holders) or self._idle.keys() != set(self._by_name.values()):
            raise RuntimeError("the KV pool lost count of its pages")

    def _hand_down(self, count: int) -> list[int]:
        pages = self._take_oldest(count)
        if self.lower:
            self.lower.save(pages, [self._name[page] for page in pages])
        return pages

    def _take_oldest(self, count: int) -> list[int]:
        if count > len(self._idle):
            raise RuntimeError("the KV pool was asked for more pages than it has")
        pages = [*islice(self._idle, count)]
        for page in pages:
            del self._idle[page], self._by_name[self._name[page]]
            self._parent[page] = NO_PAGE
        return pages
