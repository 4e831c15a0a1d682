"""`--ray-address`, on a real cluster of two nodes on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.harness.probes import scrape, stream
from tests.harness.server import Server, free_port, is_running, wait_until


@contextmanager
def node(folder, environment, *flags):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-gpus=0"]
    command += ["--num-cpus=2", "--object-store-memory=80000000", "--disable-usage-stats", *flags]
    with tempfile.NamedTemporaryFile("r", dir=folder) as log:
        process = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
        try:
            wait_until(lambda: "block forever" in Path(log.name).read_text(), "a Ray node", 120)
            yield psutil.Process(process.pid)
        finally:
            if process.poll() is None:
                kill_tree(psutil.Process(process.pid))
            process.wait()


def kill_tree(root):
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def ours(node, kind):
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()[:1]).startswith(f"trunkline::{kind}-"):
                found.append(process)
    return found


@pytest.fixture
def cluster():
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # sockets: keep short
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs,
        # unless it finds this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            "HOME": folder,
            "TMPDIR": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: stay on loopback
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_period_ms": "500",
            "PYTHONUNBUFFERED": "1",
        }
        address = f"127.0.0.1:{(port := free_port())}"
        roles = [
            ["--head", f"--port={port}", "--include-dashboard=false"],
            [f"--address={address}"],
        ]
        nodes = [stack.enter_context(node(folder, environment, *role)) for role in roles]
        yield address, environment, nodes


def test_ray_places_the_processes_and_replaces_them(tiny_model, cluster):
    address, environment, (head, other) = cluster
    flags = ("--ray-address", address, "--dp-size", 2, "--tokenizer-worker-num", 1)

    def workers_up():
        return sum(v for name, v in scrape(server.url).items() if name.startswith("worker_up:"))

    with Server(tiny_model, *flags, "--ray-gateway-nodes", 2, env=environment) as server:
        for each in (head, other):
            assert (len(ours(each, "worker")), len(ours(each, "gateway"))) == (1, 1)
        wait_until(lambda: workers_up() == 2, "both workers")

        ours(head, "gateway")[0].kill()  # its own node's supervisor restarts it
        wait_until(lambda: scrape(server.url)["restarts_total:gateway"] == 1, "a new gateway")
        wait_until(lambda: workers_up() == 2, "both workers")

        with stream(server.url, 600) as first, stream(server.url, 600, prompt="Bye") as second:
            kill_tree(other)
            assert (first(), second()) == (600, 600)
        wait_until(lambda: len(ours(head, "worker")) == 2, "Ray to move the worker", 120)
        wait_until(lambda: workers_up() == 2, "the moved worker to serve", 120)
        assert scrape(server.url)["restarts_total:worker"] == 1

        processes = ours(head, "worker") + ours(head, "gateway")
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_running(one.pid) for one in processes), "all to die")


def test_an_absent_cluster_is_named_at_once(tiny_model):
    server = Server(tiny_model, "--ray-address", f"127.0.0.1:{free_port()}").launch()
    assert server.process.wait(120) == 1
    server.close()
    assert "Cannot join the Ray cluster" in server.log()
