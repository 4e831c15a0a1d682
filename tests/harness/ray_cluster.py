"""A real Ray cluster of two nodes on this machine."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# In a process of its own, so that Ray reads the environment that the fixture sets.
START_CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
nodes = [cluster.add_node(num_cpus=2, include_dashboard=False) for _ in range(2)]
raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
print("started", cluster.address, *raylets, flush=True)
sys.stdin.read()
"""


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


@contextmanager
def ray_cluster():
    """Its address, the variables of its clients, and the process at the root of each node."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket() as dead_end:
        # Even with usage statistics off, Ray reports that they are off, and asks the clouds'
        # metadata addresses where it runs unless it finds this file.
        dead_end.bind(("127.0.0.1", 0))
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            "HOME": folder,
            "TMPDIR": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{dead_end.getsockname()[1]}",
            "no_proxy": "127.0.0.1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: stay on loopback
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_AUTH_MODE": "token",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", START_CLUSTER]
        with subprocess.Popen(command, env=os.environ | environment, **pipes) as owner:
            try:
                started = next(line for line in owner.stdout if line.startswith("started"))
                _, address, *raylets = started.split()
                yield address, environment, [psutil.Process(int(pid)) for pid in raylets]
            finally:
                kill_tree(psutil.Process(owner.pid))
