"""Whether NVIDIA's driver works, and torch with it."""

from trunkline.doctor.finding import Finding
from trunkline.supervision.machine import Driver

EXTRA = "Install the kernel packages: pip install 'trunkline[cuda]'"


def check_driver(driver: Driver | None, gpus: int, device: str, visible: str | None) -> Finding:
    """`visible` is CUDA_VISIBLE_DEVICES."""
    if device == "cpu":
        return Finding("ok", "driver", "not needed with --device cpu")
    if driver and gpus:
        major, minor = driver.cuda
        return Finding("ok", "driver", f"{driver.version}, for CUDA up to {major}.{minor}")
    if gpus:
        return Finding("ok", "driver", "AMD's, as torch for ROCm finds it")
    if not driver:
        fact = "no NVIDIA driver"
        advice = "If there is a GPU, install its driver, or start the container with `--gpus all`."
    elif driver.problem:
        fact, advice = f"the driver fails: {driver.problem}", "Check `nvidia-smi`."
    else:
        fact = f"{driver.version}, but no GPU is visible"
        advice = f"Check CUDA_VISIBLE_DEVICES={visible!r}." if visible is not None else ""
        advice = advice or "Check `nvidia-smi`."
    if device == "cuda":
        return Finding("FAILED", "driver", fact, advice)
    return Finding("warning", "driver", f"{fact}, so models run on the CPU", advice)


def check_build(version: str, built_for: str | None, driver: Driver, usable: bool) -> Finding:
    """Of torch, where a GPU is to be used. `built_for` is its CUDA version."""
    if not built_for:
        return Finding("FAILED", "torch", f"{version} is built without CUDA", EXTRA)
    fact, major = f"{version}, for CUDA {built_for}", int(built_for.partition(".")[0])
    if usable:
        return Finding("ok", "torch", fact)
    if major > driver.cuda[0]:
        advice = (
            f"Update the driver to one for CUDA {major}, or install a torch for CUDA "
            f"{driver.cuda[0]} without the `cuda` extra; `make serve` does that."
        )
        return Finding("FAILED", "torch", f"{fact}, is too new for the driver", advice)
    advice = "Check this user's access to /dev/nvidia*, and that nvidia-uvm is loaded."
    return Finding("FAILED", "torch", f"{fact}, cannot open the GPU", advice)
