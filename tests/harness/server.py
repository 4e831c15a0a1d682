"""A real `trunkline` command, run for a test. Imports no client library until one is used."""

import functools
import os
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT = 240
_SERVING = re.compile(r'^(?:Serving .*? at (\S+)|\{"message": "Serving".*"url": "(.*?)")', re.M)


def wait_until(condition, what="the condition", timeout=60):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """`with Server(model, "--dp-size", 2) as server:` enters once it serves.

    It takes a free port, a temporary data folder and one thread a rank, unless the flags say
    otherwise. `url` is the HTTP address, or for `command="worker"` the first worker's endpoint. To
    start several at once, call `launch()` on each before entering them.
    """

    def __init__(self, model, *flags, command="serve", env=None, cwd=ROOT, program=None):
        self.model = str(model)
        self.url = None
        self.process = None
        self._flags = [str(flag) for flag in flags]
        self._command = [*(program or [sys.executable, "-m", "trunkline"]), command, self.model]
        self._env = env or {}
        self._cwd = cwd
        self._folder = tempfile.TemporaryDirectory(prefix="trunkline-test-")
        self._log = Path(self._folder.name, "log")
        self._last_log = ""
        self._relays = {}

    def __enter__(self):
        try:
            self.launch()
            wait_until(self._has_started, "the server to start", START_TIMEOUT)
        except BaseException as error:
            self.close()
            error.add_note(self.log())
            raise
        return self

    def __exit__(self, kind, *_):
        self.close()
        if kind:
            print(self.log())

    def launch(self):
        """Start the command without waiting for it."""
        if self.process is None:
            defaults = ["--port", "0", "--data-dir", f"{self._folder.name}/data"]
            defaults += ["--cpu-threads", "1"]  # tests run several servers on few cores
            with self._log.open("wb") as log:
                self.process = subprocess.Popen(
                    [*self._command, *defaults, *self._flags],  # of two flags the later wins
                    stdout=log,
                    stderr=log,
                    cwd=self._cwd,
                    env=os.environ | self._env,
                )
        return self

    def close(self):
        """Stop it without draining."""
        for relay in self._relays.values():
            relay.shutdown()
            relay.server_close()
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            self.process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.process.kill()
            self.process.wait()
        self._last_log = self.log()
        self._folder.cleanup()

    def log(self):
        """All that its processes have written."""
        return self._log.read_text(errors="replace") if self._log.exists() else self._last_log

    @functools.cached_property
    def client(self):
        return self.openai()

    def openai(self, url=None, api_key=None):
        """An SDK client that does not retry, and sends the server's first key if it has any."""
        import openai

        if api_key is None and "--api-key" in self._flags:
            api_key = self._flags[self._flags.index("--api-key") + 1]
        base_url = f"{url or self.url}/v1"
        return openai.OpenAI(base_url=base_url, api_key=api_key or "-", max_retries=0, timeout=240)

    def processes(self):
        """Process ids by name: `gateway-0`, `worker-0`, and `worker-0.1` for its second rank."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                title = "".join(child.cmdline()[:1])
                if title.startswith(("trunkline::gateway-", "trunkline::worker-")):
                    found[title.removeprefix("trunkline::").strip()] = child.pid
        return dict(sorted(found.items()))

    def pids(self, kind):
        """Of each "gateway", each "worker" (its first rank) or each "rank", in order."""
        pattern = r"worker-[\d.]+" if kind == "rank" else rf"{kind}-\d+"
        return [pid for name, pid in self.processes().items() if re.fullmatch(pattern, name)]

    def gateway_urls(self):
        """For each gateway, a URL that reaches it alone, also after it has been replaced."""
        for name in self.processes():
            if name.startswith("gateway-") and name not in self._relays:
                self._relays[name] = _Relay(functools.partial(self.connect, name))
        scheme = self.url.partition(":")[0]
        return [
            f"{scheme}://127.0.0.1:{relay.server_address[1]}" for relay in self._relays.values()
        ]

    def connect(self, name):
        """A socket that the named gateway has accepted. The kernel chooses, so this retries."""
        address = ("127.0.0.1", int(self.url.rpartition(":")[2]))

        def attempt():
            connection = socket.create_connection(address, timeout=120)
            port = connection.getsockname()[1]
            if wait_until(lambda: self._gateway_serving(port), "a gateway to accept") == name:
                return connection
            connection.close()
            return None

        return wait_until(attempt, f"a connection to {name}")

    def _gateway_serving(self, client_port):
        for name, pid in self.processes().items():
            with suppress(psutil.NoSuchProcess):
                sockets = psutil.Process(pid).net_connections("tcp") if "gateway" in name else []
                if any(one.raddr and one.raddr.port == client_port for one in sockets):
                    return name
        return None

    def _has_started(self):
        if match := _SERVING.search(self.log()):
            self.url = match[1] or match[2]
            return True
        assert self.process.poll() is None, f"the server exited with {self.process.returncode}"
        return False


class _Relay(socketserver.ThreadingTCPServer):
    """Copies bytes between each of its clients and a socket from `connect`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, connect):
        super().__init__(("127.0.0.1", 0), None)
        self._connect = connect
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def finish_request(self, client, _):
        with self._connect() as gateway, suppress(OSError):
            other = {client: gateway, gateway: client}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select(other, [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    other[source].sendall(data)
