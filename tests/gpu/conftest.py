"""These need CUDA. With TRITON_INTERPRET=1, those marked `interpretable` run on the CPU.

With TRUNKLINE_KERNELS=portable, they run as where FlashInfer and sgl-kernel are not installed.
"""

import gc
import os
import sys
from unittest import mock

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if os.environ.get("TRUNKLINE_KERNELS") == "portable":  # which servers read as their flag
    sys.modules.update(flashinfer=None, sgl_kernel=None)


@pytest.fixture(scope="session")
def device():
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda:0")


@pytest.fixture(scope="session")
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16  # NumPy has no bfloat16


@pytest.fixture
def gpu_backend(device, monkeypatch):
    """In the interpreter, engines get the GPU's back end, less its graphs."""
    if device.type == "cuda":
        return
    from trunkline.workers import build
    from trunkline.workers.backend_cuda import CudaBackend
    from trunkline.workers.deterministic.cuda import InvariantCudaBackend
    from trunkline.workers.runner.cuda import CudaRunner

    def build_backend(launch, group):
        invariant = launch.settings.model.enable_deterministic_inference
        return (InvariantCudaBackend if invariant else CudaBackend)(launch, group)

    monkeypatch.setattr(build, "build_backend", build_backend)
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in ("compile", "capture"):
        monkeypatch.setattr(CudaRunner, name, mock.Mock())


@pytest.fixture
def allocated(device):
    """The bytes in use, without those of earlier tests' engines that await the collector."""

    def measure():
        gc.collect()
        return torch.cuda.memory_allocated(device)

    return measure
