"""Pages that come from elsewhere join the prefix cache, and none is lost on the way."""

import numpy as np

from trunkline.workers.scheduler.kv_import import KVImport
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.prefix import PrefixLookup
from trunkline.workers.scheduler.salt import Salt
from trunkline.workers.scheduler.scheduler import Scheduler

TOKENS = np.arange(100, dtype=np.int32)  # six full pages


def scheduler_of(pages, windows=(None,)):
    return Scheduler(Limits(1, pages, 128, 16, 0, 0, windows=windows))


def lookup(scheduler, tokens=TOKENS, salt=b""):
    return PrefixLookup(scheduler.pool, scheduler.limits, tokens, Salt(salt), (), {})


def begin(scheduler, tokens=TOKENS):
    found = lookup(scheduler, tokens)
    return KVImport(scheduler, found, found.longest(lambda _: True))


def test_filled_pages_are_hits_and_the_others_go_back():
    scheduler = scheduler_of(11)
    pages = begin(scheduler)
    assert (len(pages.pages), scheduler.pool.available) == (6, 4)
    pages.finish(4)
    assert lookup(scheduler).longest().cached == [pages.pages[:4].tolist()]
    assert lookup(scheduler, salt=b"other").longest().end == 0
    scheduler.pool.audit()


def test_the_cached_prefix_is_held_while_the_rest_evicts_others():
    scheduler = scheduler_of(7)
    first = begin(scheduler, TOKENS[:40])
    first.finish(2)
    begin(scheduler, TOKENS[1:70]).finish(4)
    rest = begin(scheduler)
    rest.finish(4)
    assert lookup(scheduler).longest().cached == [[*first.pages, *rest.pages]]
    scheduler.pool.audit()


def test_a_twin_that_came_first_is_kept():
    scheduler = scheduler_of(20)
    early, late = begin(scheduler), begin(scheduler)
    early.finish(3)
    late.finish(6)
    assert lookup(scheduler).longest().cached == [[*early.pages[:3], *late.pages[3:]]]
    scheduler.pool.audit()


def test_a_window_needs_only_its_last_pages_but_all_of_those():
    scheduler = scheduler_of(20, (None, 33))
    hit = lookup(scheduler).longest(lambda _: True)
    assert [(each.group.index, each.place) for each in hit.missing[5:]] == [(0, 5), (1, 4), (1, 5)]
    begin(scheduler).finish(7)
    assert lookup(scheduler).longest().end == 0
    begin(scheduler).finish(1)
    assert lookup(scheduler).longest().end == 6
    assert lookup(scheduler, TOKENS[:80]).longest().end == 0
    scheduler.pool.audit()
