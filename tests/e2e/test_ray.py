"""`--ray-address`, on a real cluster of two nodes on this machine."""

import signal

import pytest

from tests.harness.probes import scrape, stream
from tests.harness.ray_cluster import kill_tree, ours, ray_cluster
from tests.harness.server import Server, free_port, is_running, wait_until


@pytest.fixture
def cluster():
    with ray_cluster() as running:
        yield running


def test_ray_places_the_processes_and_replaces_them(tiny_model, cluster):
    address, environment, (head, other) = cluster
    flags = ("--ray-address", address, "--tokenizer-worker-num", 1)
    flags += ("--prefill-workers", 1, "--decode-workers", 1)

    def total(prefix):
        return sum(value for name, value in scrape(server.url).items() if name.startswith(prefix))

    def workers_up():
        return total("worker_up:")

    with Server(tiny_model, *flags, "--ray-gateway-nodes", 2, env=environment) as server:
        for each in (head, other):
            assert (len(ours(each, "worker")), len(ours(each, "gateway"))) == (1, 1)
        wait_until(lambda: workers_up() == 2, "both workers")
        with stream(server.url, 5, prompt="Over to you. " * 100) as finish:
            assert finish() == 5
        assert total("worker_transferred_pages_total:") > 0

        ours(head, "gateway")[0].kill()  # its own node's supervisor restarts it
        wait_until(lambda: scrape(server.url)["restarts_total:gateway"] == 1, "a new gateway")
        wait_until(lambda: workers_up() == 2, "both workers")

        with stream(server.url, 300) as first, stream(server.url, 300, prompt="Bye") as second:
            kill_tree(other)
            assert (first(), second()) == (300, 300)
        wait_until(lambda: len(ours(head, "worker")) == 2, "Ray to move the worker", 120)
        wait_until(lambda: workers_up() == 2, "the moved worker to serve", 120)
        # Until Ray misses the node it may place the worker there again, which counts too.
        assert scrape(server.url)["restarts_total:worker"] >= 1

        processes = ours(head, "worker") + ours(head, "gateway")
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_running(one.pid) for one in processes), "all to die")

    with Server(tiny_model, "--ray-address", address, env=environment) as server:
        with stream(server.url, 300) as finish:
            server.process.terminate()
            assert finish() == 300
        assert server.process.wait(60) == 0
        wait_until(lambda: not ours(head, "worker") + ours(head, "gateway"), "all to end")


def test_an_absent_cluster_is_named_at_once(tiny_model):
    server = Server(tiny_model, "--ray-address", f"127.0.0.1:{free_port()}").launch()
    assert server.process.wait(120) == 1
    server.close()
    assert "Cannot join the Ray cluster" in server.log()
