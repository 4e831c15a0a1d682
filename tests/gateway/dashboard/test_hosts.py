"""Which gateways a dashboard lists, on its own host and through a shared store."""

import asyncio
import os
import subprocess
import sys
import time

import msgspec

from tests.harness.redis_server import RedisServer
from tests.harness.server import ROOT
from trunkline.gateway.dashboard.local_host import LocalHost
from trunkline.gateway.dashboard.other_hosts import (
    DIRECTORY,
    FORGET_AFTER,
    HOST,
    SILENT_AFTER,
    OtherHosts,
)
from trunkline.gateway.store.records import open_records
from trunkline.protocol.dashboard import Host
from trunkline.shared.metrics import GatewayMetrics, Generated
from trunkline.shared.settings.store import StoreSettings

VERSION_1 = b"""{"id": "a", "name": "node", "time": 1.5, "counts": {"stop": 1},
  "first_token": [1, 0], "inter_token": [0, 1], "gateways": [{"name": "gateway-0", "pid": 7,
  "health": "ready", "in_flight": 2, "generations": 1, "cpu_seconds": 0.5, "memory_bytes": 9}]}"""


def host_at(folder):
    folder.mkdir(exist_ok=True)
    metrics = GatewayMetrics(str(folder))
    metrics.beat("ready")
    return metrics, LocalHost(metrics, str(folder))


def healths(host):
    return [(gateway.name, gateway.health) for gateway in host.gateways]


def test_a_dead_gateway_shows_until_it_is_replaced_and_a_hung_one_is_stalled(tmp_path, monkeypatch):
    first, local = host_at(tmp_path)
    lives_once = "from trunkline.shared.metrics import *;"
    lives_once += f"GatewayMetrics('{tmp_path}', 1).request_began()"
    subprocess.run([sys.executable, "-c", lives_once], check=True, cwd=ROOT)
    first.beat("ready")
    host = local.host()
    assert healths(host) == [("gateway-0", "ready"), ("gateway-1", "down")]
    assert [gateway.in_flight for gateway in host.gateways] == [0, 0]
    assert (host.gateways[0].pid, host.gateways[0].memory_bytes > 0) == (os.getpid(), True)
    assert local.speaks_for_host()

    GatewayMetrics(str(tmp_path), 1)
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert healths(local.host()) == [("gateway-0", "stalled"), ("gateway-1", "starting")]
    assert not local.speaks_for_host()


def test_hosts_see_each_other_until_one_falls_silent_and_is_forgotten(tmp_path, monkeypatch):
    (metrics, here), (_, there) = host_at(tmp_path / "a"), host_at(tmp_path / "b")
    metrics.generated(Generated("x", "stop", 10, 4, 3, 1.0, 0.5))
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)

    async def check(url):
        nonlocal now
        records = open_records(StoreSettings(store=url))
        ours, theirs = OtherHosts(here, records, "model"), OtherHosts(there, records, "model")
        await asyncio.gather(ours.publish(), theirs.publish())
        assert [host.id for host in await ours.others()] == [there.host_id]
        assert await OtherHosts(there, records, "another model").others() == []
        (seen,) = await theirs.others()
        assert (seen.counts["stop"], seen.counts["cached_tokens"]) == (1, 4)
        assert healths(seen) == healths(here.host())

        now += SILENT_AFTER + 1
        assert healths(*await theirs.others()) == [("gateway-0", "silent")]
        now += FORGET_AFTER
        await theirs.publish()
        assert await theirs.others() == []
        assert await records.get(HOST, "", here.host_id) is None

        await records.delete(DIRECTORY, "", "model")  # as when the store restarts
        await ours.publish()
        assert [host.id for host in await theirs.others()] == [here.host_id]
        await records.close()

    with RedisServer(tmp_path) as redis:
        asyncio.run(check(redis.url))


def test_a_record_of_version_1_opens():
    assert msgspec.json.decode(VERSION_1, type=Host).gateways[0].in_flight == 2
