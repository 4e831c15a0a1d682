"""A real Redis or Valkey server on a free loopback port, behind a password."""

import os
import shutil
import socket
import subprocess
import time

import pytest


class RedisServer:
    password = "hunter2-for-redis"

    def __init__(self, folder):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if self._program is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "neither redis-server nor valkey-server is installed"
            )
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password]
        flags += ["--dir", str(self._folder), "--save", ""]
        self.process = subprocess.Popen([self._program, *flags], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"{self._program} exited with {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()
