"""A child's side of supervision: it reads its launch, and reports how it is doing.

The channel is an inherited socket. The launch comes down it, which keeps secrets off command
lines, and reports go up, one line each.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from typing import NoReturn, TypeVar

import msgspec
from setproctitle import setproctitle

from trunkline.shared.launch import GatewayLaunch, WorkerLaunch
from trunkline.shared.logs import configure_logging

CHANNEL_VARIABLE = "_TRUNKLINE_CHANNEL"
BEAT_INTERVAL = 0.5  # seconds

Launch = TypeVar("Launch", GatewayLaunch, WorkerLaunch)

log = logging.getLogger(__name__)


class StartupError(Exception):
    """A failure whose message names the cause and the way out. Shown without a traceback."""


class Report(StrEnum):
    READY = "ready"
    ALIVE = "alive"
    LEAVING = "leaving"
    FAILED = "failed"  # followed by the cause


class Watchdog:
    """Shows that a loop advances. Once it has beaten, a process that stops beating is replaced."""

    def __init__(self) -> None:
        self._due = 0.0

    def beat(self) -> None:
        """Cheap enough for every turn of the loop, and does nothing without a supervisor."""
        now = time.monotonic()
        if now >= self._due:
            self._due = now + BEAT_INTERVAL
            _report(Report.ALIVE)


def report_ready() -> None:
    """Say that this process serves. Of a worker's ranks, only the first needs to."""
    _report(Report.READY)


def report_leaving() -> None:
    """Say that this process only finishes its requests, so that its replacement may start now."""
    _report(Report.LEAVING)


def run_child(launch_type: type[Launch], main: Callable[[Launch], object]) -> NoReturn:
    """Run `main` on the supervisor's launch, and exit."""
    gc.freeze()  # what has been imported stays
    gc.enable()
    launch = _read_launch(launch_type)
    setproctitle(f"trunkline::{launch.name}")
    configure_logging(launch.settings.server, launch.name)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor decides the order of a shutdown
    status = 1
    try:
        main(launch)
        status = 0
    except StartupError as error:
        _report(Report.FAILED, str(error))
    except Exception as error:
        log.exception("Crashed")
        _report(Report.FAILED, f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit can wait for ever on a library's thread or a dead rank's collective.
    os._exit(status)


def _read_launch(launch_type: type[Launch]) -> Launch:
    if CHANNEL_VARIABLE not in os.environ:
        sys.exit("Start this process with `trunkline serve`, `gateway` or `worker`.")
    channel = int(os.environ[CHANNEL_VARIABLE])
    os.set_inheritable(channel, False)
    with open(channel, "rb", closefd=False) as stream:
        data = stream.read()
    if not data:
        sys.exit("The supervisor is gone.")
    os.set_blocking(channel, False)
    return msgspec.msgpack.decode(data, type=launch_type)


def _report(report: Report, text: str = "") -> None:
    if channel := os.environ.get(CHANNEL_VARIABLE):
        line = f"{report} {' '.join(text.split())[:2000]}\n"
        with contextlib.suppress(BlockingIOError, ConnectionError):  # it is stopped, or gone
            os.write(int(channel), line.encode(errors="replace"))
