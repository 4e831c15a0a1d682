"""The packages of faster kernels. A GPU serves without them, on torch and Triton alone."""

import importlib
import os
import re
import sysconfig
from dataclasses import dataclass
from functools import cache

from trunkline.workers.device.traits import Traits

_EXTRA = "the `cuda` extra has it where it can run"


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    distribution: str
    speeds_up: str

    def obstacle(self, gpu: Traits) -> str | None:
        """Imports it, or says why that cannot be done and what would help."""
        if gpu.rocm:
            return "it is for NVIDIA's GPUs"
        _put_scripts_on_path()
        return _import(self.module)


SGL_KERNEL = Library("sgl-kernel", "sgl_kernel", "sglang-kernel", "large steps with 8-bit weights")
FLASHINFER = Library(
    "FlashInfer", "flashinfer", "flashinfer-python", "latent attention, and long prompts on Hopper"
)


def _put_scripts_on_path() -> None:
    """FlashInfer compiles with the `ninja` that pip installed, in an environment not activated."""
    path, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([*path, scripts])


@cache
def _import(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a binary that does not fit this torch or driver raises anything
        return _explain(module, error)
    return None


def _explain(module: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == module:
        return f"it is not installed; {_EXTRA}"
    missing = re.search(r"(lib[\w+-]+)\.so[\d.]*(?=: cannot open)", str(error))
    if missing and not missing[1].startswith(("libcu", "libnv", "libc10", "libtorch")):
        return f"it needs {missing[0]}; install the system's {missing[1]}"
    # sgl-kernel's message begins with a page of advice, and then lists the errors that it met.
    listed = re.search(r"^- \w+Error: (.*)", str(error), re.MULTILINE)
    cause = listed[1] if listed else str(error).strip().partition("\n")[0]
    return f"it does not load ({cause}); {_EXTRA}"
