"""Finds how many of a request's leading pages need no computing.

A request can go on from a page's end if every group has what later tokens see: all pages up to
there, or with a window only the last few. With recurrent state it can go on only from a snapshot,
which may lie within a page.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from trunkline.shared.pages import PAGE_SIZE, PrefixHash, page_digests
from trunkline.workers.scheduler.groups import CacheGroup
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.pages import NO_PAGE, PagePool
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.salt import Salt

Elsewhere: TypeAlias = Callable[[bytes], bool]  # whether the page of this name could be brought in
# After how many tokens snapshots were taken, by the hash of the whole pages before them.
Taken: TypeAlias = Mapping[bytes, frozenset[int]]

SNAPSHOT = CacheGroup(-1, None)  # stands for a group among `Missing` pages
_PIECE_BYTES = 3
_HASHED_AHEAD = 8  # pages


def whole_pages_digest(tokens: Ints, salt: Salt) -> bytes:
    prefix = salt.start()
    prefix.update(salt.pack(tokens, 0, len(tokens) & -PAGE_SIZE))
    return prefix.digest()


def snapshot_names(tokens: Ints, salt: Salt, digest: bytes, pages: int) -> list[bytes]:
    """Of the pages of the snapshot that follows `tokens`, given their `whole_pages_digest`."""
    stem = _stem(digest, salt.pack(tokens, len(tokens) & -PAGE_SIZE, len(tokens)))
    return [stem + piece.to_bytes(_PIECE_BYTES) for piece in range(pages)]


def _stem(digest: bytes, rest: bytes) -> bytes:
    """The word makes the hashed length odd, which that of a page's hash never is."""
    return hashlib.sha256(digest + rest + b"state").digest()[:-_PIECE_BYTES]


class Missing(NamedTuple):
    group: CacheGroup
    place: int  # among the request's pages
    name: bytes


class Hit(NamedTuple):
    tokens: int
    cached: list[list[int]]  # for each group, the pool's pages among those from `first(end)` on
    snapshot: list[int]  # and the pool's leading pages of the snapshot
    missing: list[Missing]  # the others: group by group, and in order

    @property
    def end(self) -> int:
        """In whole pages."""
        return self.tokens // PAGE_SIZE

    def anchors(self, group: CacheGroup) -> list[int]:
        """To hold these is to hold all of the group's `cached`."""
        pages = self.cached[group.index]
        return pages if group.window else pages[-1:]


class PrefixLookup:
    """Make it on the step loop. Another thread may call `longest`, for an answer that may age."""

    def __init__(
        self,
        pool: PagePool,
        limits: Limits,
        tokens: Ints,
        salt: Salt,
        boundaries: Sequence[int],
        taken: Taken,
    ) -> None:
        self.tokens, self.salt = tokens, salt
        self.pages = len(tokens) // PAGE_SIZE
        self._pool = pool
        self._groups = groups = limits.groups
        self._limits = limits
        self._boundaries, self._taken = boundaries, taken
        # The first group's tree is bisected, which spares a hash for each page of a long hit.
        tree = groups[0].window is None
        self._path_suffices = tree and len(groups) == 1 and not limits.state_pages
        tip, self._prefix = pool.match(tokens, salt) if tree else (NO_PAGE, salt.start())
        self._path = pool.path(tip)
        self.matched = len(self._path) * PAGE_SIZE  # the tokens that the first group has cached
        self._digests = pool.names(self._path)
        self._later: PrefixHash | None = None  # of all the pages in `_digests`, once they are more

    def in_use(self) -> int:
        """How many leading pages some running request has too."""
        return len(self._path) - self._pool.cost_of_holding(self._path[-1]) if self._path else 0

    def hash_at(self, end: int) -> PrefixHash:
        if end == len(self._path):
            return self._prefix.copy()
        state = self.salt.start()
        state.update(self.salt.pack(self.tokens, 0, end * PAGE_SIZE))
        return state

    def snapshot_at(self, tokens: int) -> int:
        """The pool's last page of the snapshot after so many, or `NO_PAGE`."""
        last = self._limits.snapshot_pages(tokens) - 1
        return self._pool.find(self._stem_at(tokens) + last.to_bytes(_PIECE_BYTES))

    def longest(self, elsewhere: Elsewhere | None = None) -> Hit:
        if self._path_suffices and not elsewhere:
            return Hit(self.matched, [self._path], [], [])
        tokens, names = self._end(elsewhere) * PAGE_SIZE, list[bytes]()
        if self._limits.state_pages:
            tokens, names = self._last_snapshot(tokens, elsewhere)
        end, cached, missing = tokens // PAGE_SIZE, [], []
        for group in self._groups:
            pages = [] if group.index else self._path[:end]
            for place in range(group.first(end) + len(pages), end):
                name = self._name(group, place)
                if page := self._pool.find(name):
                    pages.append(page)
                else:
                    missing.append(Missing(group, place, name))
            cached.append(pages)
        snapshot = [*takewhile(bool, map(self._pool.find, names))]
        missing += [Missing(SNAPSHOT, end, name) for name in names[len(snapshot) :]]
        return Hit(tokens, cached, snapshot, missing)

    def _last_snapshot(self, most: int, elsewhere: Elsewhere | None) -> tuple[int, list[bytes]]:
        """Its place and its pages' names, given that the KV of `most` tokens is there."""

        def has(name: bytes) -> bool:
            return bool(self._pool.find(name) or (elsewhere and elsewhere(name)))

        for tokens in self._likely_places(most):
            stem, pages = self._stem_at(tokens), self._limits.snapshot_pages(tokens)
            if has(stem + (pages - 1).to_bytes(_PIECE_BYTES)):
                names = [stem + piece.to_bytes(_PIECE_BYTES) for piece in range(pages)]
                if all(map(has, names)):
                    return tokens, names
        return 0, []

    def _likely_places(self, most: int) -> Iterator[int]:
        """Descending. To try every place would take a hash for each token.

        A snapshot that another request left is most likely near where the two part. Further back
        are those that this worker took, and other workers' at the ends of pages and of messages.
        """
        near = max(most - PAGE_SIZE, 0)
        yield from range(min(most + PAGE_SIZE - 1, len(self.tokens)), near, -1)
        digests = self.hash_at(0).digest(), *self._digests[: near // PAGE_SIZE]
        marked = set(self._boundaries).union(*filter(None, map(self._taken.get, digests)))
        ends = range(PAGE_SIZE, near + 1, PAGE_SIZE)
        yield from sorted({*ends, *(at for at in marked if 0 < at <= near)}, reverse=True)

    def _stem_at(self, tokens: int) -> bytes:
        whole = tokens // PAGE_SIZE
        before = self._name(self._groups[0], whole - 1) if whole else self.hash_at(0).digest()
        return _stem(before, self.salt.pack(self.tokens, whole * PAGE_SIZE, tokens))

    def _end(self, elsewhere: Elsewhere | None) -> int:
        def has(group: CacheGroup, place: int) -> bool:
            name = self._name(group, place)
            return bool(self._pool.find(name) or (elsewhere and elsewhere(name)))

        end, sliding = self.pages, []
        for group in self._groups:
            if group.window:
                sliding.append(group)
            elif group.index or elsewhere:
                places = range(0 if group.index else len(self._path), end)
                end = next((place for place in places if not has(group, place)), end)
            else:
                end = len(self._path)
        place = end - 1
        while seeing := [group for group in sliding if place >= group.first(end)]:
            if not all(has(group, place) for group in seeing):
                end = place
            place -= 1
        return end

    def _name(self, group: CacheGroup, place: int) -> bytes:
        if place >= (known := len(self._digests)):
            self._later = self._later or self._prefix.copy()
            pages = self.salt.pages(self.tokens[: (place + _HASHED_AHEAD) * PAGE_SIZE], known)
            self._digests += page_digests(self._later, pages)
        return group.name(self._digests[place])
