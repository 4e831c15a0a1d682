"""What this machine has, and how the processes divide it. Found without importing torch."""

import importlib.util
import math
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings

_HIP_LIBRARY = "libtorch_hip.so"


class Driver(NamedTuple):
    """What NVIDIA's driver says of itself."""

    version: str = ""
    cuda: tuple[int, int] = (0, 0)  # the newest that it runs
    gpus: int = 0
    problem: str = ""  # why an installed driver does not work


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank runs."""

    device: str
    sharers: int
    threads: int


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int  # those that the workers will use

    @classmethod
    def detect(cls, device: str) -> "Machine":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus, tool = 0, "nvidia-smi"
        if device != "cpu" and _torch_is_for_rocm():
            gpus, tool = _rocm_gpus(), "amd-smi"
        elif device != "cpu" and (driver := read_driver()):
            gpus = visible_gpus(driver.gpus, visible)
        if device == "cuda" and not gpus:
            hint = tool if visible is None else f"CUDA_VISIBLE_DEVICES={visible!r}"
            raise StartupError(f"--device is cuda but no GPU is visible; check {hint}")
        return cls(_usable_cores(), gpus)

    def gateways(self, settings: Settings, *, workers_here: bool) -> int:
        if settings.server.tokenizer_worker_num:
            return settings.server.tokenizer_worker_num
        if workers_here and not self.gpus:
            return 1  # it outruns any model on the CPU, which needs the cores
        return max(1, min(self.cores // 3, 8 * settings.of_attention_group().server.dp_size))

    def usable_gpus(self, settings: Settings) -> range:
        first = settings.server.base_gpu_id
        if 0 < self.gpus <= first:
            raise StartupError(f"--base-gpu-id is {first}, but only {self.gpus} GPU(s) are visible")
        return range(first, self.gpus)

    def placements(self, settings: Settings) -> list[list[RankPlacement]]:
        """For each worker, those of its ranks on this node. Ranks take the GPUs in turn."""
        size = settings.node_ranks
        ranks = range(settings.server.dp_size * size)
        gpus = self.usable_gpus(settings)
        devices = [f"cuda:{gpus[rank % len(gpus)]}" if gpus else "cpu" for rank in ranks]
        if self.gpus:  # threads only load weights and fill grammar masks
            threads = min(8, self.cores // (2 * len(ranks)))
        else:  # a core's second hardware thread slows matrix products down
            threads = min(self.cores, psutil.cpu_count(logical=False) or self.cores) // len(ranks)
        threads = settings.server.cpu_threads or max(1, threads)
        sharers = Counter(devices)
        placements = [RankPlacement(device, sharers[device], threads) for device in devices]
        return [placements[start : start + size] for start in ranks[::size]]


def visible_gpus(installed: int, visible: str | None) -> int:
    """Follow CUDA, which reads `CUDA_VISIBLE_DEVICES` up to the first entry that names no GPU."""
    if visible is None or not installed:
        return installed

    def names_gpu(entry: str) -> bool:
        return int(entry) < installed if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return len(set(takewhile(names_gpu, map(str.strip, visible.split(",")))))


def read_driver() -> Driver | None:
    """None where no driver is installed."""
    import pynvml  # slow to import, and most commands never ask

    try:
        pynvml.nvmlInit()
        try:
            version = pynvml.nvmlSystemGetDriverVersion()
            cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
            return Driver(version, (cuda // 1000, cuda % 1000 // 10), pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except pynvml.NVMLError_LibRmVersionMismatch as error:
        return Driver(problem=f"{error}; reboot, to load the updated driver")
    except pynvml.NVMLError as error:
        return Driver(problem=str(error))


def _torch_is_for_rocm() -> bool:
    torch = importlib.util.find_spec("torch")
    return bool(torch and Path(str(torch.origin)).with_name("lib").joinpath(_HIP_LIBRARY).exists())


def _rocm_gpus() -> int:
    """torch is asked, in a process of its own: three variables and the container may hide some."""
    script = "import torch; print(torch.cuda.device_count())"
    asked = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"torch for ROCm does not load ({cause}); mend it, or pass --device cpu")
    return int(asked.stdout.split()[-1])


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container limit, or "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
