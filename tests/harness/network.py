"""Machines for a test: network namespaces, joined by cables."""

import ctypes
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

CLONE_NEWNET = 0x40000000


class Host:
    """A network namespace without a name or a way out. It ends with this process at the latest."""

    def __init__(self, stack):
        if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
            pytest.skip("needs iproute2 and util-linux")
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip("making a network namespace needs root")
        self.pid = holder.pid
        self.enter = ["nsenter", "--net", f"--target={holder.pid}"]
        self.trunkline = [*self.enter, sys.executable, "-m", "trunkline"]
        self.ip("link set lo up")
        self._thread = stack.enter_context(ThreadPoolExecutor(1, initializer=self._join))

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True)

    def connect(self, other, n=0):
        """This host becomes 10.0.n.1 on `cable<n>`, and the other 10.0.n.2 on `cable`."""
        self.ip(f"link add cable{n} type veth peer name cable netns {other.pid}")
        for host, device, end in ((self, f"cable{n}", 1), (other, "cable", 2)):
            host.ip(f"address add 10.0.{n}.{end}/24 dev {device}")
            host.ip(f"link set {device} up")

    def listening(self):
        """The addresses of its TCP ports."""
        lines = subprocess.check_output([*self.enter, "ss", "-Hltn"], text=True).splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

    def call(self, function, *arguments, **options):
        """Sockets that `function` opens belong to this host."""
        return self._thread.submit(function, *arguments, **options).result()

    def _join(self):
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
