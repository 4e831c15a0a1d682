"""One child process, as its supervisor sees it. The child's side is `shared.child`."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from trunkline.shared.child import CHANNEL_VARIABLE, Report
from trunkline.shared.launch import GatewayLaunch, WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared

ROOT = Path(__file__).resolve().parents[2]
_STOPPED_LIMIT = 10.0  # seconds; a stopped process is surely not just busy


class Process:
    def __init__(self, module: str, launch: GatewayLaunch | WorkerLaunch) -> None:
        self.name = launch.name
        self.reports: set[Report] = set()
        self._watchdog = launch.settings.server.watchdog_timeout
        self._cause = ""
        self._unread = b""
        self._silent = self._stopped = 0.0  # seconds

        threads = 1 if isinstance(launch, GatewayLaunch) else launch.threads
        inherited = [launch.listener] if launch.listener >= 0 else []
        self._channel, their_channel = socket.socketpair()
        their_lifeline, write_end = os.pipe()
        self._lifeline = os.fdopen(write_end, "wb")
        with their_channel, os.fdopen(their_lifeline, "rb"):
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.DEVNULL,
                pass_fds=[their_channel.fileno(), their_lifeline, *inherited],
                env=_environment(threads) | {CHANNEL_VARIABLE: str(their_channel.fileno())},
                start_new_session=True,
            )
            _kill_group_on_close(their_lifeline, self._popen.pid)
        with suppress(ConnectionError):  # it is dead already, which `check` will find
            self._channel.sendall(msgspec.msgpack.encode(launch))
            self._channel.shutdown(socket.SHUT_WR)
        self._channel.setblocking(False)

    @property
    def status(self) -> int | None:
        """The exit status, once `check` has seen it end."""
        return self._popen.returncode

    @property
    def cause(self) -> str:
        """Why it ended."""
        if self._cause:
            return self._cause
        if self.status and self.status < 0:
            hint = ", perhaps for want of memory" if self.status == -signal.SIGKILL else ""
            return f"ended by signal {-self.status} ({signal.strsignal(-self.status)}){hint}"
        return f"exited with status {self.status}"

    def check(self, elapsed: float) -> None:
        """Read its reports, reap it if it has ended, and kill it if it has hung."""
        if self.status is not None:
            return
        flags = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        change = os.waitid(os.P_PID, self._popen.pid, flags)
        self._silent += elapsed
        self._read_reports()
        if change and change.si_code != os.CLD_STOPPED:
            self.kill()  # what it left behind; until it is reaped, its id cannot be reused
            self._popen.wait()
            self._channel.close()
            self._lifeline.close()
            return
        self._stopped = self._stopped + elapsed if change else 0.0
        if hang := self._hang():
            self.kill(hang)

    def terminate(self) -> None:
        if self.status is None:
            os.kill(self._popen.pid, signal.SIGTERM)

    def kill(self, cause: str = "") -> None:
        self._cause = self._cause or cause
        if self.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    def _hang(self) -> str | None:
        watchdog = self._watchdog
        if self._stopped:
            too_long = self._stopped > min(watchdog, _STOPPED_LIMIT)
            return f"stopped by a signal for {self._stopped:.0f} s" if too_long else None
        if self.reports and self._silent > watchdog:  # it is silent while it loads
            return f"its loop stood still for {watchdog:g} s (--watchdog-timeout)"
        return None

    def _read_reports(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while data := self._channel.recv(65536):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            word, _, text = line.decode(errors="replace").partition(" ")
            self.reports.add(Report(word))
            self._silent = 0.0
            if word == Report.FAILED:
                self._cause = text


def _kill_group_on_close(read_end: int, group: int) -> None:
    """Have the kernel kill a process group when the pipe's write end closes, as when we die.

    Unlike `PR_SET_PDEATHSIG` this reaches the child's own children, and unlike a watching thread
    it works on a process that is stopped or stuck.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def _environment(threads: int) -> dict[str, str]:
    ours = {item.variable for item in declared(Settings)}  # the launch has them, secrets included
    environment = {name: value for name, value in os.environ.items() if name.upper() not in ours}
    environment.pop("VLLM_API_KEY", None)
    environment["OMP_NUM_THREADS"] = str(threads)
    if "OMP_WAIT_POLICY" not in environment:
        # By default OpenMP's threads spin for milliseconds, and crawl once anything shares a core.
        environment.setdefault("GOMP_SPINCOUNT", "2000")
    environment["SPT_NOENV"] = "1"  # a process title must not overwrite /proc/PID/environ
    if ROOT.name not in ("site-packages", "dist-packages"):  # a checkout, perhaps not installed
        paths = filter(None, [str(ROOT), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment
