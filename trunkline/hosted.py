"""The process behind `trunkline.Server`: `trunkline serve`, reporting to the program that began it.

The flags come down a socket as a line of JSON. One line goes back: where it serves, or why not.
"""

import json
import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress

from setproctitle import setproctitle

from trunkline import commands
from trunkline.cli import launch_settings
from trunkline.flags.given import Given, UsageError
from trunkline.shared.adapters import base_names
from trunkline.shared.child import StartupError
from trunkline.shared.logs import configure_logging
from trunkline.shared.settings import Settings

_DEFAULTS = (Given("--port", "0", "port"), Given("--log-level", "warning", "log_level"))
_WATCH_SECONDS = 0.2

log = logging.getLogger(__name__)


def main(channel: int, parent: int) -> None:
    os.environ["SPT_NOENV"] = "1"
    setproctitle("trunkline::serve")
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    connection = socket.socket(fileno=channel)
    connection.set_inheritable(False)

    def report(**facts: str) -> None:
        with connection, suppress(OSError):  # the parent may be gone, or have had its answer
            connection.sendall(json.dumps(facts).encode() + b"\n")

    def announce(url: str | None, _: list[str], settings: Settings) -> None:
        report(
            url=commands.reachable(str(url)),
            model=base_names(settings)[0],
            api_key=next(iter(settings.server.api_key), "none"),
        )

    status = 1
    try:
        for number in (signal.SIGINT, signal.SIGTERM):  # the parent may ignore or block them
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with connection.makefile("rb") as lines:
            words = json.loads(lines.readline())
        settings, warnings = launch_settings("serve", words, os.environ, *_DEFAULTS)
        configure_logging(settings.server, "trunkline")
        for warning in warnings:
            log.warning("%s", warning)
        commands.serve(settings, announce)
        status = 0
    except (UsageError, StartupError) as error:
        report(error=str(error))
    except Exception as error:
        log.exception("Crashed")
        report(error=f"{type(error).__name__}: {error}")
    raise SystemExit(status)


def _end_with(parent: int) -> None:
    """`PR_SET_PDEATHSIG` would follow the parent's thread, and its forks would keep a pipe open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGINT)  # a second signal skips the drain
