"""The admin routes across two gateways, which serve toy workers."""

import os
import signal
import tempfile

import httpx
import pytest

from tests.harness.mesh import ToyProcess
from tests.harness.server import Server, wait_until
from tests.harness.toy_worker import Toy
from trunkline.shared.checkpoint import tokenizer_fingerprint


@pytest.fixture(scope="module")
def toys(tiny_model):
    with tempfile.TemporaryDirectory() as folder:
        fingerprint = tokenizer_fingerprint(str(tiny_model))
        toys = [ToyProcess(Toy(f"ipc://{folder}/{name}", tokenizer=fingerprint)) for name in "ab"]
        yield toys
        for toy in toys:
            toy.kill()


@pytest.fixture(scope="module")
def server(tiny_model, toys):
    flags = ("--tokenizer-worker-num", 2, "--worker-urls", toys[0].url)
    with Server(tiny_model, *flags, command="gateway") as server:
        yield server


def post(gateway, action, url):
    return httpx.post(f"{gateway}/admin/workers/{action}", json={"url": url}, timeout=60)


def states(gateway):
    workers = httpx.get(f"{gateway}/admin/workers", timeout=60).json()["workers"]
    return {worker["url"]: worker["state"] for worker in workers}


def test_a_change_holds_on_every_gateway_and_after_a_restart(server, toys):
    one, other = server.gateway_urls()
    configured, added = (toy.url for toy in toys)
    body = {"prompt": [1, 2], "max_tokens": 400, "seed": 1, "ignore_eos": True}
    expected = httpx.post(f"{one}/v1/completions", json=body, timeout=60).json()["choices"]

    assert post(one, "add", added).json()["added"] == [added]
    assert post(other, "add", added).json()["added"] == [added]
    assert post(one, "remove", configured).json()["removed"] == [configured]
    # Read through /metrics, because listing the workers makes a gateway read the store.
    wait_until(lambda: configured not in httpx.get(f"{other}/metrics", timeout=60).text)
    assert (
        httpx.post(f"{other}/v1/completions", json=body, timeout=60).json()["choices"] == expected
    )

    killed = server.pids("gateway")[1]
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: len(set(server.pids("gateway")) - {killed}) == 2)
    wait_until(lambda: states(other) == {added: "ready"})

    listing = post(other, "add", configured).json()
    assert (listing["added"], listing["removed"]) == ([added], [])
    assert post(other, "drain", added).status_code == 202
    wait_until(lambda: toys[1].exit_code == 0)
    assert states(one)[added] != "ready"
    assert post(one, "drain", added).status_code == 404

    assert post(one, "remove", added).json()["added"] == []
    wait_until(lambda: states(one) == states(other) == {configured: "ready"})


@pytest.mark.parametrize(
    ("action", "url", "status", "words"),
    [
        ("add", None, 400, "body must be"),
        ("add", "http://127.0.0.1:1", 400, "not a worker's URL"),
        ("add", "tcp://0.0.0.0:1", 400, "beyond loopback"),
        ("add", "file:///workers", 400, "--worker-urls"),
        ("remove", "ipc:///nobody", 404, "not on the list"),
        ("drain", "ipc:///nobody", 404, "No connected worker"),
    ],
)
def test_a_bad_url_is_refused_and_changes_nothing(server, action, url, status, words):
    before = states(server.url).keys()
    answer = post(server.url, action, url)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (status, "url")
    assert words in error["message"]
    assert states(server.url).keys() == before
