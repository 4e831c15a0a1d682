"""How processes divide a machine."""

import os
import shutil
import subprocess
import sys

import pynvml
import pytest

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.server import ServerSettings
from trunkline.supervision.machine import Machine, visible_gpus


def settings(tp=1, **server):
    return Settings(model=ModelSettings(tp_size=tp), server=ServerSettings(**server))


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 4), ("", 0), ("-1", 0), ("3, 1", 2), ("0,2,-1,1", 2), ("1,7,0", 1), ("GPU-a,GPU-b", 2)],
)
def test_cuda_visible_devices(visible, count):
    assert visible_gpus(4, visible) == count
    assert visible_gpus(0, visible) == 0


# The part of the driver's library that is read. `STATUS` is what starting it returns.
NVML = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return STATUS; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "570.86"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12080; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (pynvml.NVML_SUCCESS, "Driver(version='570.86', cuda=(12, 8), gpus=3, problem='') 2"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "reboot, to load the updated driver') 0"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "problem='Driver Not Loaded') 0"),
    ],
)
def test_the_driver_is_read_through_its_library(tmp_path, status, expected):
    library = tmp_path / "libnvidia-ml.so.1"
    compiler = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-o", library, "-xc", "-"]
    subprocess.run(compiler, input=NVML, text=True, check=True)
    script = "from trunkline.supervision.machine import *\n"
    script += "print(read_driver(), Machine.detect('auto').gpus)"
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,2"}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert expected in output


def test_a_torch_for_rocm_counts_the_gpus(tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib/libtorch_hip.so").touch()
    (tmp_path / "torch/__init__.py").write_text("class cuda:\n    device_count = lambda: 8")
    script = "from trunkline.supervision.machine import *; print(Machine.detect('auto').gpus)"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"8\n"


def test_asking_for_cuda_without_a_gpu_names_the_variable(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match="CUDA_VISIBLE_DEVICES=''"):
        Machine.detect("cuda")
    assert Machine.detect("auto").gpus == 0


@pytest.mark.parametrize(
    ("gpus", "dp", "tp", "expected"),
    [
        (4, 2, 2, [[(0, 1), (1, 1)], [(2, 1), (3, 1)]]),
        (1, 2, 1, [[(0, 2)], [(0, 2)]]),
        (2, 3, 1, [[(0, 2)], [(1, 1)], [(0, 2)]]),
        (1, 1, 2, [[(0, 2), (0, 2)]]),
    ],
)
def test_ranks_take_the_gpus_in_turn_and_know_who_shares(gpus, dp, tp, expected):
    placements = Machine(16, gpus).placements(settings(tp, dp_size=dp))
    assert [[(int(s.device[5:]), s.sharers) for s in worker] for worker in placements] == expected


def test_cpu_ranks_divide_the_cores(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert Machine(16, 0).placements(settings(dp_size=2))[0][0].threads == 4
    assert Machine(2, 0).placements(settings(2, dp_size=2))[0][0].threads == 1
    assert Machine(16, 0).placements(settings(cpu_threads=3))[0][0].threads == 3


def test_the_number_of_gateways_suits_the_machine():
    assert Machine(16, 1).gateways(settings(), workers_here=True) == 5
    assert Machine(192, 8).gateways(settings(), workers_here=True) == 8
    assert Machine(16, 0).gateways(settings(), workers_here=True) == 1
    assert Machine(16, 0).gateways(settings(), workers_here=False) == 5
    assert Machine(2, 0).gateways(settings(tokenizer_worker_num=4), workers_here=True) == 4
