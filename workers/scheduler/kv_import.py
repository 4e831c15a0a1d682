"""Brings pages that were computed elsewhere into the prefix cache."""

import numpy as np

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.pages import NO_PAGE
from trunkline.workers.scheduler.prefix import Hit, PrefixLookup
from trunkline.workers.scheduler.scheduler import Scheduler


class KVImport:
    """Holds a hit's cached pages, and takes `pages` for its missing ones, until `finish`.

    The scheduler must have `spare_pages` for the hit.
    """

    def __init__(
        self, scheduler: Scheduler, lookup: PrefixLookup, hit: Hit, *, protect: bool = True
    ) -> None:
        """Only the lower tier, whose copies keep their own order, may turn `protect` off."""
        self._pool = pool = scheduler.pool
        self._tokens, self._salt = lookup.tokens, lookup.salt
        self._missing = hit.missing
        self._held = [list(hit.anchors(group)) for group in scheduler.limits.groups]
        self._held.append(hit.snapshot[-1:])
        for pages in self._held:
            for page in pages:
                pool.hold(page)
        self.pages = np.array(pool.allocate(len(hit.missing)), np.int32)
        if protect and pool.lower:
            pool.lower.protect(self.pages)

    def finish(self, filled: int) -> None:
        """Cache so many of `pages`, filled by the time a step runs. Nothing may write the rest."""
        pool, pages = self._pool, self.pages.tolist()
        for page, (group, place, name) in zip(pages[:filled], self._missing, strict=False):
            held = self._held[group.index]
            parent = held.pop() if held and not group.window else NO_PAGE
            content = self._salt.pack(self._tokens, place * PAGE_SIZE, (place + 1) * PAGE_SIZE)
            held.append(pool.publish(page, parent, name, content))
        pool.free(pages[filled:])
        for held in self._held:
            for page in held:
                pool.release(page)
