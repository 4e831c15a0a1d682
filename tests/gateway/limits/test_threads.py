import contextvars
from types import SimpleNamespace

from trunkline.gateway.limits import threads
from trunkline.gateway.limits.threads import TENANT, PythonThreads


def test_only_the_key_that_held_the_gil_rests_before_its_next_call(monkeypatch):
    now, rests, pool = [100.0], [], PythonThreads()
    clock = SimpleNamespace(
        monotonic=lambda: now[0], thread_time=lambda: now[0], sleep=rests.append
    )
    monkeypatch.setattr(threads, "time", clock)

    def work(seconds):
        now[0] += seconds

    def rests_before(tenant, seconds):
        rests.clear()
        context = contextvars.copy_context()
        context.run(TENANT.set, tenant)
        context.run(pool.submit, work, seconds).result()
        return rests

    assert rests_before("a", 0.01) == []
    assert rests_before("a", 10) == []
    assert rests_before("b", 0) == []
    assert rests_before("a", 0) == [0.25]
    assert rests_before("a", 0) == []
    pool.shutdown()
