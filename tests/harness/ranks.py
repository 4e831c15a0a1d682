"""Real ranks for a test. They fork from one new process, so that torch is imported once."""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # collecting would only walk torch's modules, during the imports and at exit

import torch

from tests.harness.server import ROOT
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.parallel.group import Group


def run_ranks(module, size, folder, *numbers):
    """What `module.main(group, folder, *numbers)` returns on each rank. It may have a `join`."""
    command = [sys.executable, "-m", __name__, module.__name__, folder, *map(str, (size, *numbers))]
    (folder / "rendezvous").unlink(missing_ok=True)  # it would have an earlier run's addresses
    with subprocess.Popen(command, cwd=ROOT, process_group=0) as parent:
        try:
            assert parent.wait(280) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    return [torch.load(folder / f"rank-{rank}", weights_only=False) for rank in range(size)]


def _run_rank(module, folder, rank, size, *numbers):
    torch.set_num_threads(1)
    settings = Settings(model=ModelSettings(tp_size=size))
    join = getattr(module, "join", Group.join)
    group = join(WorkerLaunch(settings, "", 0, "", rank, f"file://{folder}/rendezvous"))
    torch.save(module.main(group, folder, *numbers), folder / f"rank-{rank}")


def _fork_ranks(module, folder, size, *numbers):
    gc.freeze()
    gc.enable()
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=_run_rank, args=(module, folder, rank, size, *numbers)
        )
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    name, folder, *numbers = sys.argv[1:]
    sys.exit(_fork_ranks(importlib.import_module(name), Path(folder), *map(int, numbers)))
