"""Several gateways' registries on one real store."""

import asyncio
import contextlib
import time

import pytest

from tests.harness.redis_server import RedisServer
from tests.harness.server import wait_until
from trunkline.gateway.adapters import registry
from trunkline.gateway.adapters.catalog import Catalog
from trunkline.gateway.adapters.registry import RECORD, Registry
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.interface import FOR_GOOD
from trunkline.gateway.store.records import open_records
from trunkline.gateway.store.sqlite import SqliteStore
from trunkline.protocol.adapters import Adapter, Preloaded
from trunkline.shared.settings.store import StoreSettings

FLAGGED, A, NEW_A = Adapter("f", "/f", b"0"), Adapter("a", "/a", b"1"), Adapter("a", "/a2", b"2")

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Gateway:
    def __init__(self, records, started_at):
        self.records, self.catalog, self.in_use = records, Catalog(("base", "default")), set()
        preloaded = Preloaded(started_at, (FLAGGED,), 16)
        self.registry = Registry(self.catalog, lambda: self.in_use, preloaded, records, "model")

    @property
    def adapters(self):
        return {each.adapter for each in self.catalog.listed.values()}


@pytest.fixture
async def start(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "SYNC_INTERVAL", 0.02)
    first = time.time()
    async with contextlib.AsyncExitStack() as stack:

        async def start(started_at=first, store=None):
            records = open_records(StoreSettings(data_dir=str(tmp_path), store=store))
            await records.start()
            stack.push_async_callback(records.close)
            gateway = Gateway(records, started_at)
            await gateway.registry.start()
            stack.push_async_callback(gateway.registry.close)
            return gateway

        yield start


async def test_a_change_holds_everywhere_once_it_returns(start):
    one, other = await start(), await start()
    await one.registry.load(A, in_place=False)
    assert one.adapters == other.adapters == (await start()).adapters == {FLAGGED, A}
    with pytest.raises(ApiError, match="loaded already"):
        await other.registry.load(NEW_A, in_place=False)
    one.in_use = {A}  # replacing does not wait for it
    await other.registry.load(NEW_A, in_place=True)
    assert one.adapters == {FLAGGED, NEW_A}


async def test_unloading_waits_for_requests_of_that_name_alone(start):
    one, other = await start(), await start()
    await one.registry.load(A, in_place=False)
    other.in_use = {A, FLAGGED}
    unloading = asyncio.create_task(one.registry.unload("a"))
    await asyncio.to_thread(wait_until, lambda: other.adapters == {FLAGGED})
    assert not (await asyncio.wait([unloading], timeout=0.2))[0]
    other.in_use = {FLAGGED}
    await unloading
    with pytest.raises(ApiError, match="No adapter named 'a'"):
        await other.registry.unload("a")


async def test_loads_at_once_lose_none_and_give_a_name_to_one(start):
    gateways = [await start() for _ in range(3)]
    loads = [
        gateway.registry.load(Adapter(name, f"/{n}", b"1"), in_place=False)
        for n, gateway in enumerate(gateways)
        for name in ("same", f"own{n}")
    ]
    results = await asyncio.gather(*loads, return_exceptions=True)
    assert sum(isinstance(result, ApiError) for result in results) == 2
    assert len(gateways[0].adapters) == 5 and gateways[0].adapters == gateways[2].adapters


async def test_flags_win_over_an_earlier_run_but_not_over_this_one(start):
    first = await start()
    await first.registry.load(A, in_place=False)
    await first.registry.unload("f")
    assert (await start()).adapters == {A}  # a gateway that has been restarted
    next_run = await start(time.time())
    assert next_run.adapters == {FLAGGED, A}
    await next_run.registry.load(NEW_A, in_place=False)


async def test_a_stored_record_opens_and_a_dead_gateway_is_not_waited_for(start, tmp_path):
    store = SqliteStore(tmp_path, 2**30)
    record = b"""{"version": 1, "record": {"revision": 3,
        "changes": {"a": {"at": 1.5, "folder": "/a", "digest": "MQ=="}},
        "gateways": {"gone": {"alive_until": %f, "revision": 2, "finishing": ["a"]}}}}"""
    await store.put("adapters::model", record % (dead_at := time.time() + 0.4), FOR_GOOD)
    await store.close()
    gateway = await start()
    assert gateway.adapters == {FLAGGED, A}
    await gateway.registry.unload("a")
    assert time.time() > dead_at - 0.001


async def test_a_store_that_loses_its_data_gets_it_back(start, tmp_path):
    with RedisServer(tmp_path) as redis:
        gateway = await start(store=redis.url)
        await gateway.registry.load(A, in_place=False)
        await gateway.records.delete(RECORD, "", "model")
        await gateway.registry.unload("f")
        assert (await start(store=redis.url)).adapters == {A}
    with pytest.raises(ApiError, match="store is unavailable"):
        await gateway.registry.unload("a")
    assert gateway.adapters == {A}


async def test_every_way_to_name_an_adapter(start):
    find = (await start()).catalog.find
    assert find(None) is find("") is find("base") is find("default", "") is None
    for names in [("f",), ("base:f",), ("default:f",), ("base", "f"), (None, "/f"), ("f", "x")]:
        assert find(*names) == FLAGGED
    for names, field in [(("x",), "model"), (("x:f",), "model"), (("base", "x"), "lora_path")]:
        with pytest.raises(ApiError) as caught:
            find(*names)
        assert (caught.value.status, caught.value.param) == (404, field)
