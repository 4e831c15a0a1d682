"""The packages of faster kernels. A GPU serves without them, on torch and Triton alone."""

import importlib
import re
from dataclasses import dataclass
from functools import cache

from trunkline.workers.device.traits import Traits


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    speeds_up: str

    def obstacle(self, gpu: Traits) -> str | None:
        """Imports it, or says why that cannot be done and what would help."""
        return "it is for NVIDIA's GPUs" if gpu.rocm else _import(self.module)


SGL_KERNEL = Library("sgl-kernel", "sgl_kernel", "large steps with 8-bit weights")
FLASHINFER = Library("FlashInfer", "flashinfer", "latent attention, and long prompts on Hopper")


@cache
def _import(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a binary that does not fit this torch or driver raises anything
        return _explain(module, error)
    return None


def _explain(module: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == module:
        return "it is not installed; the `cuda` extra has it, for CUDA 13"
    missing = re.search(r"(lib[\w+-]+)\.so[\d.]*(?=: cannot open)", str(error))
    if missing and not missing[1].startswith(("libcu", "libnv", "libc10", "libtorch")):
        return f"it needs {missing[0]}; install the system's {missing[1]}"
    # sgl-kernel's message begins with a page of advice, and then lists the errors that it met.
    listed = re.search(r"^- \w+Error: (.*)", str(error), re.MULTILINE)
    cause = listed[1] if listed else str(error).strip().partition("\n")[0]
    return f"it does not load ({cause}); the `cuda` extra has the versions that fit, for CUDA 13"
