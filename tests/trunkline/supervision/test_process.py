"""The watchdog, on a real child that misbehaves on purpose."""

import os
import time

import psutil
import pytest

from tests.harness.server import is_running, wait_until
from trunkline.shared.child import Report
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.server import ServerSettings
from trunkline.supervision.process import Process

CHILD = """
import os, subprocess, time
from trunkline.shared.child import Watchdog, report_ready, run_child
from trunkline.shared.launch import WorkerLaunch

def main(launch):
    subprocess.Popen(["sleep", "600"])
    watchdog = Watchdog()
    watchdog.beat()
    report_ready()
    while not os.path.exists(launch.model_folder + "/hang"):
        watchdog.beat()
        time.sleep(0.01)
    time.sleep(600)

run_child(WorkerLaunch, main)
"""


@pytest.fixture
def process(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = Settings(server=ServerSettings(watchdog_timeout=2))
    process = Process("stand_in", WorkerLaunch(settings, str(tmp_path), 0, ""))
    wait_until(lambda: process.check(0) or Report.READY in process.reports)
    yield process
    process.kill()
    wait_until(lambda: process.check(0) or process.status is not None)


def test_a_loop_that_stands_still_is_killed_with_its_children(process, tmp_path):
    (child,) = (one for one in psutil.Process().children() if "worker-0" in "".join(one.cmdline()))
    (grandchild,) = child.children()
    for _ in range(3):  # longer than the limit in all, but it beats
        process.reports.clear()
        wait_until(lambda: process.check(0) or Report.ALIVE in process.reports)
        process.check(1.5)
    assert os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    (tmp_path / "hang").touch()
    while process.status is None:
        process.check(0.2)
        time.sleep(0.05)
    assert "--watchdog-timeout" in process.cause
    wait_until(lambda: not is_running(grandchild.pid), "its child to die")
