"""Users take turns at the threads."""

import threading
from contextlib import closing

import pytest

from trunkline.shared.fair_threads import FairThreads


def test_a_user_with_many_calls_goes_behind_the_others():
    order, gate = [], threading.Event()
    with closing(FairThreads(1, 1, "test")) as threads:
        threads.submit("a", gate.wait)
        calls = [threads.submit(user, order.append, user) for user in "aaaabbc"]
        calls[1].cancel()
        gate.set()
        for call in calls[2:]:
            call.result()
    assert "".join(order) == "bcabaa"


def test_a_user_holds_no_more_than_its_share():
    gate = threading.Event()
    with closing(FairThreads(3, 2, "test")) as threads:
        held = [threads.submit("a", gate.wait) for _ in range(5)]
        assert threads.submit("b", abs, -1).result(60) == 1
        with pytest.raises(ZeroDivisionError):
            threads.submit("b", divmod, 1, 0).result(60)
        assert not any(call.running() or call.done() for call in held[2:])
    gate.set()
    assert all(call.cancelled() for call in held[2:])
