"""What a worker says of GPUs, drivers and kernel packages that the tests make up."""

import os
import shutil
import subprocess
import sysconfig
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trunkline.shared.child import StartupError
from trunkline.workers.device.traits import Traits, traits_of
from trunkline.workers.device.usable import check_gpu
from trunkline.workers.kernels.libraries import Library

GPU = torch.device("cuda:0")
OLD_DRIVER = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040)."
)


@pytest.fixture
def machine(monkeypatch):
    def install(cuda=None, hip=None, complaint=None, **properties):
        def is_available():
            if complaint:
                warnings.warn(complaint, stacklevel=1)
            return bool(properties)

        gpu = SimpleNamespace(multi_processor_count=1, **properties)
        monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=cuda, hip=hip))
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)

    yield install
    traits_of.cache_clear()


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ({}, "built for no GPU; install the `cuda` extra"),
        (dict(cuda="13.0", complaint=OLD_DRIVER), "too old .* CUDA 13.0. .* without the `cuda`"),
        (dict(cuda="13.0", complaint="Error 802 (Triggered internally at"), "GPU: Error 802. Run"),
        (
            dict(cuda="13.0", name="Tesla T4", major=7, minor=5, shared_memory_per_block_optin=1),
            "Tesla T4 has compute capability 7.5, and the kernels need 8.0",
        ),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused_with_its_cause(machine, found, message):
    machine(**found)
    with pytest.raises(StartupError, match=message):
        check_gpu(GPU)


def test_an_mi300_is_no_hopper(machine):
    machine(hip="7.2", name="MI300X", major=9, minor=4)
    check_gpu(GPU)
    assert not (traits_of(GPU).hopper or traits_of(GPU).pdl)
    assert Library("", "json", "", "").obstacle(traits_of(GPU)) == "it is for NVIDIA's GPUs"


@pytest.mark.parametrize(
    ("module", "error", "obstacle"),
    [
        ("absent_library", None, "it is not installed"),
        ("without_numa", "libnuma.so.1: cannot open shared object", "install the system's libnuma"),
        ("without_cuda", "libcudart.so.13: cannot open shared object", "not load (libcudart.so.13"),
        ("for_another_torch", "undefined symbol: _ZN3c10", "not load (undefined symbol: _ZN3c10)"),
    ],
)
def test_why_a_library_is_left_out(tmp_path, monkeypatch, module, error, obstacle):
    if error:
        message = f"\nCould not load!\n- ImportError: {error}\n- ModuleNotFoundError: common_ops"
        (tmp_path / f"{module}.py").write_text(f"raise ImportError({message!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "/usr/bin")
    assert obstacle in Library("", module, "", "").obstacle(Traits())


def test_the_environments_ninja_is_found_without_activating_it(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert Library("", "json", "", "").obstacle(Traits()) is None
    assert os.get_exec_path() == ["/nowhere", sysconfig.get_path("scripts")]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("header", "flags", "installs"),
    [
        (None, [], 'torch==2.13.0 -e "."'),
        (None, ["TORCH=rocm7.2"], 'whl/rocm7.2 -e "."'),
        ("Driver Version: 470.82   CUDA Version: 11.4", [], 'torch==2.13.0 -e "."'),
        ("Driver Version: 550.54   CUDA Version: 12.4", [], 'whl/cu126 -e "."'),
        ("Driver Version: 570.86   CUDA Version: 12.8", [], 'whl/cu128 -e "."'),
        ("Driver Version: 580.65   CUDA Version: 13.0", [], 'install -e ".[cuda]"'),
        ("a table of another form", [], 'install -e ".[cuda]"'),
    ],
)
def test_make_installs_what_the_driver_runs(tmp_path, header, flags, installs):
    script = f"echo '| NVIDIA-SMI {header} |'" if header else "exit 9"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    printed = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "serve", *flags],
        cwd=Path(__file__).parents[3],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    assert installs in " ".join(printed.split())
