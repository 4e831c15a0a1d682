"""The operators in torch's own terms: the CPU path, and the reference for the CUDA kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class PlainKernels:
    def pack(self, weight: Tensor) -> Any:
        """Keep a float32 weight in 16 bits where that loses nothing, as with most checkpoints.

        Decoding on a CPU is bound by reading weights. FBGEMM reads half as many bytes, widens
        them in registers, and multiplies and sums in float32.
        """
        fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        if fbgemm and weight.is_cpu and weight.dtype == torch.float32 and _fits_float16(weight):
            return torch.ops.quantized.linear_prepack_fp16(weight, None)
        return weight

    def linear(self, x: Tensor, weight: Tensor | torch.ScriptObject, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, weight)
        return out if bias is None else out.add_(bias)

    def gated_linear(
        self, x: Tensor, weight: Tensor | torch.ScriptObject, bias: Tensor | None
    ) -> Tensor:
        gate, up = self.linear(x, weight, bias).chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(x, weight.shape, weight, eps)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        residual.add_(x)
        return self.norm(residual, weight, eps), residual


def _fits_float16(weight: Tensor) -> bool:
    """Whether float16 moves the matrix by less than one rounding to float32 would.

    It holds every bfloat16 value from 2^-17 to 2^16 exactly, and smaller ones to within 2^-25.
    """
    blocks = weight.flatten().split(1 << 16)  # small enough to stay in the cache
    error = torch.stack([torch.dist(block, block.half().float()) for block in blocks]).norm()
    return bool(error <= weight.norm() * 2**-24)
