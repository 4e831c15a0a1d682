"""The compilers that Triton and FlashInfer call on a first start, looked for as they do it."""

import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from trunkline.doctor.finding import Finding

_WITHOUT = (
    "Unless FlashInfer's kernels are already built, long prompts are slower on Hopper, and so is "
    "latent attention (DeepSeek, LongCat)."
)


def _which(environment: Mapping[str, str], *names: str) -> str | None:
    found = (shutil.which(name, path=environment.get("PATH")) for name in names)
    return next(filter(None, found), None)


def check_c_compiler(environment: Mapping[str, str]) -> Finding:
    names = [environment["CC"]] if environment.get("CC") else ["gcc", "clang"]
    if not (compiler := _which(environment, *names)):
        advice = "Install gcc, or name a compiler in CC."
        return Finding("FAILED", "C compiler", "none, and Triton needs one", advice)
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        advice = "Install Python's headers, such as python3-dev."
        return Finding("FAILED", "C compiler", "no Python.h, which Triton needs", advice)
    return Finding("ok", "C compiler", compiler)


def check_flashinfer_tools(cuda: str, environment: Mapping[str, str]) -> Iterator[Finding]:
    """`cuda` is the version that torch is built for."""
    on_path = _which(environment, "nvcc")
    home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    home = home or str(Path(on_path).parents[1] if on_path else "/usr/local/cuda")
    yield _check_nvcc(environment.get("FLASHINFER_NVCC") or f"{home}/bin/nvcc", cuda)

    tools = {"ninja": "pip install ninja", environment.get("CXX", "c++"): "install g++"}
    for name, remedy in tools.items():
        if path := _which(environment, name):
            yield Finding("ok", Path(name).name, path)
        else:
            advice = f"Put it on the PATH ({remedy}). {_WITHOUT}"
            yield Finding("warning", Path(name).name, "not on the PATH", advice)


def _check_nvcc(path: str, cuda: str) -> Finding:
    advice = f"Install the CUDA toolkit {cuda}, and set CUDA_HOME to its folder. {_WITHOUT}"
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    if not (release := re.search(r"release (\d+)\.\d+", said.decode(errors="replace"))):
        return Finding("warning", "nvcc", f"{path} is missing or does not run", advice)
    fact = f"{release[0]}, {path}"
    if release[1] != cuda.partition(".")[0]:
        return Finding("warning", "nvcc", f"{fact}, but torch is for CUDA {cuda}", advice)
    return Finding("ok", "nvcc", fact)
