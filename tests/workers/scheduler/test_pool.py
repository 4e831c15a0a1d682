"""The pool of pages by itself."""

import pytest

from trunkline.workers.scheduler.pages import PagePool


def test_it_never_gives_fewer_pages_than_were_asked_for():
    pool = PagePool(4)
    with pytest.raises(RuntimeError, match="more pages than it has"):
        pool.allocate(4)
    assert sorted(pool.allocate(3)) == [1, 2, 3]
