"""What a device can do. Other code asks for the trait that it needs, not for the kind of device."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

HOST = torch.device("cpu")
ADA = (8, 9)
ROCM_SHARED_MEMORY = 64 << 10  # what all of AMD's GPUs have


@dataclass(frozen=True)
class Traits:
    """The defaults are the CPU's, on which tests also run kernels in Triton's interpreter."""

    name: str = "CPU"
    asynchronous: bool = False  # it runs behind the host, on streams, and reads pinned memory
    half_precision: bool = False  # it computes faster in 16 bits than in 32
    collectives: str = "gloo"
    rocm: bool = False
    # NVIDIA's. AMD's GPUs count as Ada: Triton gives them its types, and none of Hopper's means.
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 4
    shared_memory: int = sys.maxsize  # bytes for one program

    @property
    def hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def pdl(self) -> bool:
        """Whether a kernel may start while the one before it still runs."""
        return self.capability >= (9, 0)

    def stages(self, wanted: int) -> int:
        """Of a kernel's pipeline of loads. AMD's shared memory holds two."""
        return min(wanted, 2) if self.rocm else wanted


@cache
def traits_of(device: torch.device) -> Traits:
    if device.type != "cuda":
        return Traits()
    gpu: Any = torch.cuda.get_device_properties(device)
    rocm = torch.version.hip is not None
    return Traits(
        name=gpu.name,
        asynchronous=True,
        half_precision=True,
        collectives="nccl",
        rocm=rocm,
        capability=ADA if rocm else (gpu.major, gpu.minor),
        multiprocessors=gpu.multi_processor_count,
        shared_memory=ROCM_SHARED_MEMORY if rocm else gpu.shared_memory_per_block_optin,
    )


def host_has_bfloat16() -> bool:
    """Whether the processor multiplies in it, with AMX or AVX-512 BF16."""
    has = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    return has and torch.backends.mkldnn.is_available()
