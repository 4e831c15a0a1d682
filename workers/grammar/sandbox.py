"""The worker's side of the helper process, in which a risky grammar is compiled first."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil

from trunkline.workers.grammar.backend import CompileError
from trunkline.workers.grammar.vocabulary import GrammarVocabulary

WANT_VOCABULARY, TAG, LARK = b"v", b"t", b"l"  # what the helper is asked
PASSED, REFUSED = b"+", b"-"  # the first byte of the helper's answer

_START_SECONDS = 180.0
_GRACE_SECONDS = 2.0


class CompileSandbox:
    """Starts the helper when it is first needed, and again if it has died. Calls block."""

    def __init__(self, model_folder: str, vocab_size: int, threads: int, deadline: float) -> None:
        self._arguments = [model_folder, str(vocab_size), str(threads), str(deadline)]
        self._deadline = deadline
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._vocabulary = b""
        self._closed = False

    def vocabulary(self) -> GrammarVocabulary:
        with self._lock:
            self._running()
            return msgspec.msgpack.decode(self._vocabulary, type=GrammarVocabulary)

    def check(self, kind: bytes, source: str) -> None:
        """Returns only if the grammar compiles in time, and its masks are quick."""
        with self._lock:
            control = self._running()
        started = time.monotonic()
        answer = _ask(control, kind, source.encode(), self._deadline + _GRACE_SECONDS)
        if answer == PASSED:
            return
        if answer:
            raise CompileError(answer[1:].decode())
        waited = time.monotonic() - started
        if waited >= self._deadline + _GRACE_SECONDS:  # the helper itself is stuck
            self._stop()
        if waited >= self._deadline:
            raise CompileError(
                f"The grammar or schema did not compile within {self._deadline:g} s; use fewer "
                "alternatives or smaller counts."
            )
        raise CompileError("The grammar or schema crashed its compiler; simplify it.")

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _running(self) -> socket.socket:
        if self._helper is not None and self._helper[0].poll() is None:
            return self._helper[1]
        self._stop()
        if self._closed:
            raise CompileError("The worker is shutting down.")
        control, theirs = socket.socketpair()
        module = ["-P", "-m", "trunkline.workers.grammar.helper"]
        path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
        # It forks, so it must have no threads; and it has no use for a device.
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, *module, str(theirs.fileno()), *self._arguments],
                env=os.environ | quiet | {"PYTHONPATH": os.pathsep.join(path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._helper = process, control
        answer = _ask(control, WANT_VOCABULARY, b"", _START_SECONDS)
        if not answer:
            self._stop()
            raise CompileError("The grammar compiler did not start; the worker's log says why.")
        self._vocabulary = answer
        return control

    def _stop(self) -> None:
        helper, self._helper = self._helper, None
        if helper is not None:
            process, control = helper
            if process.poll() is None:
                kill_children(process.pid)
                process.kill()
            process.wait()
            control.close()


def kill_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def _ask(control: socket.socket, kind: bytes, question: bytes, timeout: float) -> bytes:
    """Empty if no answer comes."""
    channel, theirs = socket.socketpair()
    with channel, contextlib.suppress(OSError):
        with theirs:
            socket.send_fds(control, [kind], [theirs.fileno()])
        channel.settimeout(timeout)
        channel.sendall(question)
        channel.shutdown(socket.SHUT_WR)
        with channel.makefile("rb") as stream:
            return stream.read()
    return b""
