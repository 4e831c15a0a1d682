"""`trunkline.Server`: a server that a Python program starts and stops. See also `hosted.py`.

This imports only the standard library, so that `import trunkline` is light.
"""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

_STOP_SECONDS = 15.0
_BOOTSTRAP = """\
import sys
if sys.argv[1] not in sys.path:  # a checkout that is not installed
    sys.path.insert(0, sys.argv[1])
from trunkline.hosted import main
main(channel=int(sys.argv[2]), parent=int(sys.argv[3]))
"""


class ServerError(RuntimeError):
    """The server did not start, or is not running. The message has the cause."""


class Server:
    """`trunkline serve` on a free port, for as long as a `with` block lasts.

        with trunkline.Server("Qwen/Qwen3-0.6B", context_length=8192) as server:
            client = openai.OpenAI(base_url=server.base_url, api_key=server.api_key)

    Settings are keywords, or words as on the command line. In a notebook, use `start` and `stop`.
    The server never outlives the Python process.
    """

    def __init__(self, model: str | os.PathLike[str], *flags: object, **settings: object) -> None:
        named = {"model_path": model, **settings}
        self._words = [str(word) for word in flags] + [
            f"--{name}={_text(value)}" for name, value in named.items() if value is not None
        ]
        self._process: subprocess.Popen[bytes] | None = None
        self._report: dict[str, str] = {}
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = f"{self.model} at {self.base_url}" if self._report else "not running"
        return f"<trunkline.Server: {state}>"

    @property
    def url(self) -> str:
        """The root, such as `http://127.0.0.1:41234`."""
        return self._reported("url")

    @property
    def base_url(self) -> str:
        """For OpenAI's clients. It ends in `/v1`."""
        return f"{self.url}/v1"

    @property
    def api_key(self) -> str:
        """The server's first key, or a placeholder for the clients that insist on one."""
        return self._reported("api_key")

    @property
    def model(self) -> str:
        """The name for requests."""
        return self._reported("model")

    def start(self) -> Self:
        """Return once it serves. Does nothing if it already does."""
        if self._report and self._process and self._process.poll() is None:
            return self
        self.stop()
        try:
            self._report = self._launch()
        except BaseException:  # also an interrupt
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """End its processes, without waiting for requests. It may be started again."""
        process, self._process, self._report = self._process, None, {}
        if process is None or os.getpid() != self._owner:  # a fork does not own it
            return
        atexit.unregister(self.stop)
        try:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)  # a second signal skips the drain
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            process.kill()  # its children die with it
            process.wait()

    def _launch(self) -> dict[str, str]:
        self._owner = os.getpid()
        ours, theirs = socket.socketpair()
        ours.settimeout(None)  # whatever the program's default is
        with ours, ours.makefile("rb") as replies:
            with theirs:
                theirs.setblocking(True)
                facts = Path(__file__).resolve().parents[1], theirs.fileno(), self._owner
                self._process = process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, facts)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # interrupting a notebook's cell must not reach it
                )
            atexit.register(self.stop)
            reply = b""
            with suppress(ConnectionError):
                ours.sendall(json.dumps(self._words).encode() + b"\n")  # keys stay off argv
                reply = replies.readline()
        if not reply:
            raise ServerError(f"The server exited with status {process.wait()} as it started")
        report: dict[str, str] = json.loads(reply)
        if "error" in report:
            raise ServerError(report["error"])
        return report

    def _reported(self, name: str) -> str:
        if not self._report:
            raise ServerError("The server is not running; use it in a `with`, or call start()")
        return self._report[name]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        value = [item if isinstance(item, Mapping) else str(item) for item in value]
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
