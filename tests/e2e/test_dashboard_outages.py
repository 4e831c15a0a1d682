"""The dashboard of two hosts that share a Redis store, while their processes hang, drain and end.

The tests run in order, each on what the one before has left.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.harness.adapters import WIDE, Tuned
from tests.harness.browser import Browser
from tests.harness.engine_cases import Reference
from tests.harness.probes import completion
from tests.harness.redis_server import RedisServer
from tests.harness.server import Server, free_port, wait_until

# How far each badge reaches beyond its cell.
OVERHANG = """Math.max(...[...document.querySelectorAll('td .health')].map((badge) =>
    badge.getBoundingClientRect().right - badge.parentNode.getBoundingClientRect().right))"""


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    adapter = Tuned(Reference(tiny_model, 1e-3), folder / "adapter", WIDE).folder
    lora, worker_port, port = ("--lora-paths", f"tuned={adapter}"), free_port(), free_port()
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder))
        page = stack.enter_context(Browser())

        def gateway(name, *flags):
            flags += ("--served-model-name", name, "--store", redis.url, *lora)
            flags += ("--worker-urls", f"tcp://127.0.0.1:{worker_port}")
            server = Server(tiny_model, "--tokenizer-worker-num", 1, *flags, command="gateway")
            stack.callback(server.close)
            return server.launch()

        here = gateway("first", "--port", port)
        there = gateway("first", "--failover-timeout", 0.1, "--tokenizer-worker-num", 2)
        worker = Server(tiny_model, "--port", worker_port, *lora, command="worker")
        for server in (worker, here, there):
            stack.enter_context(server)
        page.open(f"{here.url}/dashboard")
        yield SimpleNamespace(
            page=page,
            here=here,
            there=there,
            worker=worker,
            redis=redis,
            restart=lambda name: stack.enter_context(gateway(name, "--port", port)),
        )
        assert not page.seen("Runtime.exceptionThrown")


def healths(page):
    return sorted(row[1] for row in page.rows("#gateways"))


def total(page, name):
    lines = page.text("#totals").splitlines()
    return lines[lines.index(name) + 1]


def models(page):
    return page.run("[...byId('models').options].map((option) => option.value)")


def test_it_lists_both_hosts_and_tries_an_adapter(site):
    page = site.page
    wait_until(lambda: healths(page) == ["ready"] * 3 and page.text("#health") == "Serving")
    wait_until(lambda: models(page) == ["first", "tuned"])
    page.run("byId('models').value = 'tuned'; byId('max-tokens').value = 3; byId('send').click()")
    wait_until(lambda: page.text("#outcome").startswith("Finished"))
    sent = [one["request"].get("postData", "") for one in page.seen("Network.requestWillBeSent")]
    assert any('"model":"tuned"' in body for body in sent)


def test_a_hung_gateway_is_stalled_and_a_lost_store_is_named(site):
    page = site.page
    other = min(site.there.pids("gateway"))  # the one that reports for its host
    os.kill(other, signal.SIGSTOP)
    try:
        wait_until(lambda: healths(page) == ["ready", "ready", "stalled"])
        assert page.text("#health") == "Degraded"
    finally:
        os.kill(other, signal.SIGCONT)
    site.redis.kill()
    wait_until(lambda: "store cannot be read" in page.text("#warning"))
    assert len(healths(page)) == 1
    site.redis.start()
    wait_until(lambda: not page.text("#warning"))


def test_without_a_worker_it_counts_refusals_and_the_queue_and_shows_a_drain(site):
    page, path = site.page, "/v1/completions"
    assert httpx.post(site.here.url + path, json=completion(1, n=0)).status_code == 400
    site.worker.close()
    wait_until(lambda: page.text("#health") == "No worker")
    assert httpx.post(site.there.url + path, json=completion(1), timeout=60).status_code == 503
    assert httpx.get(site.there.url + "/health").status_code == 503
    wait_until(lambda: (total(page, "Turned away"), total(page, "Rejected")) == ("1", "1"))

    wait_until(lambda: page.rows("#workers")[0][1] == "connecting")
    for width in (320, 375, 896, 900, 1024):
        page.resize(width)
        assert page.run(OVERHANG) <= 0, width
        assert page.run("document.documentElement.scrollWidth") <= width

    site.there.close()
    with ThreadPoolExecutor() as client:
        client.submit(httpx.post, site.here.url + path, json=completion(1), timeout=60)
        wait_until(lambda: total(page, "Queued") == "1")
        site.here.process.terminate()
        wait_until(lambda: page.text("#health") == "Draining")
        assert "draining" in healths(page)
        site.here.close()


def test_an_outage_leaves_a_gap_and_the_next_server_its_own_model(site):
    page = site.page
    wait_until(lambda: page.text("#health") == "Unreachable")
    wait_until(lambda: page.text("#age").endswith(" s old"))
    runs = "document.querySelector('#throughput .line').getAttribute('d').split('M').length"
    before = page.run(runs)
    site.restart("second")
    wait_until(lambda: page.run(runs) > before, "the line to begin anew", timeout=20)
    assert page.text("#age") == "Updated just now"
    assert (page.text("#model"), models(page)) == ("second", ["second"])
