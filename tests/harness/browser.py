"""One tab of headless Chromium, driven over its DevTools pipe, which needs no other package."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness.server import wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--disable-dev-shm-usage", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_KEYS = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowRight": 39}
_CONTROL = 2


class Browser:
    def __enter__(self):
        if CHROMIUM is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
        self.events = []
        self._ids = itertools.count()
        self._unread = b""
        self._session = {}
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = [*_FLAGS, f"--user-data-dir={self._profile.name}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # it does not start as root otherwise
        self._process = subprocess.Popen(
            # Chromium reads commands from descriptor 3 and answers on 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", CHROMIUM, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Network", "Log", "Page", "Runtime"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        wait_until(lambda: self.run("document.readyState") == "complete", "the empty tab")
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._profile.cleanup()

    def call(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != command["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def open(self, url):
        with self.loading():
            self.call("Page.navigate", url=url)
        assert self.run("location.href") == url

    @contextlib.contextmanager
    def loading(self):
        """Wait for the document that the block leads to. A script that ran before it has loaded
        would see the old one, or be cut off."""

        def loads():
            self.call("Browser.getVersion")  # collects the events, and asks nothing of the page
            return len(self.seen("Page.loadEventFired"))

        before = loads()
        yield
        wait_until(lambda: loads() > before, "the page to load")

    def run(self, script):
        answer = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def text(self, selector):
        """What a reader sees of the first match."""
        found = f"document.querySelector({json.dumps(selector)})"
        return self.run(f"{found}?.checkVisibility() ? {found}.innerText : ''")

    def rows(self, table):
        found = f"document.querySelectorAll({json.dumps(f'{table} tbody tr')})"
        return self.run(f"[...{found}].map((row) => [...row.cells].map((cell) => cell.innerText))")

    def press(self, key, control=False):
        event = {"key": key, "windowsVirtualKeyCode": _KEYS[key], "modifiers": _CONTROL * control}
        text = "\r" if key == "Enter" and not control else ""
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text):
        """Replace the text of the field that has the focus."""
        self.run("document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def resize(self, width, height=900, scheme="light"):
        shape = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **shape)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
