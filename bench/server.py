"""Starts a server, keeps its log, and ends it and its descendants whatever happens."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from trunkline.bench.client import CHAT, FAILURES, Address, fetch
from trunkline.bench.workloads import chat_request

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "bench" / "results"


class ServerFailed(Exception):
    """A server did not start, or has ended."""


def exit_on_sigterm() -> None:
    """So that `timeout` and the like leave no server behind."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))


def free_port() -> int:
    """A port below the ephemeral range, which a server's own connections cannot take meanwhile."""
    for port in range(30000 + threading.get_native_id() % 2000, 32768):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise ServerFailed("no free port between 30000 and 32767")


@dataclass(frozen=True)
class Process:
    popen: subprocess.Popen[bytes]
    log: Path
    launched: float

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def descendants(self, title: str = "") -> list[psutil.Process]:
        """Those alive whose command line starts with `title`."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.popen.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (words := child.cmdline()) and words[0].startswith(title):
                        found.append(child)
        return found

    def failure(self, what: str) -> ServerFailed:
        lines = self.log.read_text(errors="replace").splitlines()[-20:]
        tail = "\n".join(line[:240] for line in lines)
        return ServerFailed(f"{what}; {self.log} ends:\n{tail}")


@contextlib.contextmanager
def spawn(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Process]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as output:
        print("$", shlex.join(command), file=output, flush=True)
        try:
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                start_new_session=True,
            )
        except OSError as error:
            raise ServerFailed(f"cannot run {command[0]}: {error}") from None
    process = Process(popen, log, time.monotonic())
    try:
        yield process
    finally:
        _end(process)


def _end(process: Process) -> None:
    family = process.descendants() if process.alive else []
    process.popen.terminate()  # a moment to remove its temporary files
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.popen.wait(2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.popen.pid, signal.SIGKILL)
    deadline = time.monotonic() + 20
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
            # The next server needs the GPU memory, which is freed when the last thread ends.
            while member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
    process.popen.wait(20)


def our_environment() -> dict[str, str]:
    """Lets children import this checkout, installed or not."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}


@dataclass(frozen=True)
class Recipe:
    name: str
    command: tuple[str, ...]  # `{port}` stands for the port
    env: Mapping[str, str]


def trunkline(*arguments: str) -> Recipe:
    command = (sys.executable, "-P", "-m", "trunkline", *arguments, "--port", "{port}")
    return Recipe("Trunkline", command, our_environment())


@dataclass(frozen=True)
class Server:
    process: Process
    address: Address
    launch_seconds: float  # to the first token of a chat request


@contextlib.contextmanager
def serve(recipe: Recipe, log: Path, limit: float, key: str = "") -> Iterator[Server]:
    """Run the server, once it has generated a token within `limit` seconds."""
    address = Address("127.0.0.1", free_port(), key=key)
    command = [word.replace("{port}", str(address.port)) for word in recipe.command]
    with spawn(command, log, recipe.env) as process:
        yield Server(process, address, _first_token(process, address, limit) - process.launched)


def _first_token(process: Process, address: Address, limit: float) -> float:
    body = chat_request("default", [{"role": "user", "content": "Hello"}], 1)
    problem = ""
    while (left := process.launched + limit - time.monotonic()) > 0:
        if not process.alive:
            raise process.failure(f"the server exited with status {process.popen.returncode}")
        try:
            health = fetch(address, "/health_generate", limit=min(left, 10))
            if health.status != 404:  # not every server has that route
                health.require_ok()
            reply = fetch(address, CHAT, body, limit=min(left, 30))
            reply.require_ok()
            reply.usage()
            return reply.times[reply.first_token()]
        except FAILURES as error:
            problem = repr(error)
        time.sleep(0.1)
    raise process.failure(f"no token within {limit:.0f} s ({problem})")
