"""The periodic line's figures."""

import asyncio
import logging

from trunkline.gateway.monitoring.snapshot import Snapshot
from trunkline.gateway.monitoring.stats import log_stats, stats
from trunkline.protocol.wire import Load, WorkerInfo
from trunkline.shared.metrics import Demand, GatewayMetrics, Generated, WorkerSample


def snapshot(metrics, **loads):
    info = WorkerInfo("", "", 9, 99, 16, 100, 4)
    metrics.workers = lambda: [
        WorkerSample(url, url, True, one, info) for url, one in loads.items()
    ]
    return Snapshot.take(metrics)


def test_rates_hold_while_workers_restart_and_join():
    metrics = GatewayMetrics()
    busy = Load(computed_tokens=1000, output_tokens=500)
    before = snapshot(metrics, steady=busy, restarted=busy)
    assert stats(before, before, 10) == {}

    metrics.generated(Generated("a", "stop", 10, 4, 3, 1.0, 0.5))
    after = snapshot(
        metrics,
        steady=Load(running=2, waiting=1, used_pages=30, computed_tokens=1200, output_tokens=600),
        restarted=Load(computed_tokens=100, output_tokens=20),
        joined=busy,
    )
    assert stats(before, after, 10) == {
        "workers": 3,
        "running": 2,
        "queued": 1,
        "output_tokens_per_second": 12,
        "computed_tokens_per_second": 30,
        "kv_used": 0.1,
        "prefix_hit_rate": 0.4,
    }


def test_an_outage_is_not_idleness():
    metrics = GatewayMetrics()
    metrics.demand = lambda: Demand(queued=3, held=3)
    fields = stats(snapshot(metrics), snapshot(metrics), 10)
    assert (fields["workers"], fields["queued"]) == (0, 3)


def test_the_line_is_logged_once_for_each_interval_of_work(monkeypatch, caplog):
    monkeypatch.setattr("trunkline.gateway.monitoring.stats.INTERVAL", 1)
    caplog.set_level(logging.INFO)
    metrics = GatewayMetrics()
    metrics.beat("ready")
    snapshot(metrics, worker=Load())

    async def work_then_idle():
        logger = asyncio.create_task(log_stats(metrics))
        await asyncio.sleep(0)
        snapshot(metrics, worker=Load(computed_tokens=100, output_tokens=50))
        while not caplog.records:
            metrics.beat("ready")
            await asyncio.sleep(0.05)
        await asyncio.sleep(1.2)
        logger.cancel()

    asyncio.run(asyncio.wait_for(work_then_idle(), 20))
    [line] = caplog.records
    assert line.message == "Load"
    assert 0 < line.fields["output_tokens_per_second"] <= 50
