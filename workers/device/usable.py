"""Whether a GPU can serve at all, and what to do if not."""

import warnings

import torch

from trunkline.shared.child import StartupError
from trunkline.workers.device.traits import traits_of

OLDEST = (8, 0)  # the kernels need its bfloat16 and its matrix instructions


def check_gpu(device: torch.device) -> None:
    """Raises StartupError."""
    if not (torch.version.cuda or torch.version.hip):
        raise StartupError(
            f"torch {torch.__version__} is built for no GPU; install the `cuda` extra, or pass "
            "--device cpu."
        )
    with warnings.catch_warnings(record=True) as said:  # torch gives the reason only so
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        raise StartupError(_unavailable(" ".join(str(each.message) for each in said)))
    if (gpu := traits_of(device)).capability < OLDEST:
        raise StartupError(
            f"The {gpu.name} has compute capability {gpu.capability[0]}.{gpu.capability[1]}, and "
            "the kernels need 8.0 (Ampere) or later; use another GPU, or pass --device cpu."
        )


def _unavailable(reason: str) -> str:
    ours = f"torch {torch.__version__}"
    if "too old" in reason:
        return (
            f"The driver is too old for {ours}, which is built for CUDA {torch.version.cuda}. "
            "Update the driver, or install a torch for the CUDA version that `nvidia-smi` shows, "
            "without the `cuda` extra; `make serve` does that."
        )
    cause = reason.partition(" (Triggered internally")[0] or "it sees none"
    return f"{ours} cannot open a GPU: {cause}. Run `trunkline doctor`, or pass --device cpu."
