"""The operators on a GPU: cuBLAS and sgl-kernel, and our own for steps of a few tokens."""

import sgl_kernel  # noqa: F401  registers torch.ops.sgl_kernel
import torch
from torch import Tensor
from torch.nn import functional

from workers.kernels.chain import can_chain
from workers.kernels.skinny import MAX_TOKENS, SkinnyKernels, SkinnyTiling


class CudaKernels:
    """Calls sgl-kernel's compiled operators directly: its wrappers may compile others at run time."""

    def __init__(self, device: torch.device, tiling: SkinnyTiling | None = None) -> None:
        self._chain = can_chain(device)
        self._skinny = SkinnyKernels(tiling or SkinnyTiling(), self._chain)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._skinny.takes(x, weight):
            return self._skinny.linear(x, weight, bias, gated=False)
        return functional.linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._skinny.takes(x, weight):
            return self._skinny.linear(x, weight, bias, gated=True)
        out = x.new_empty((len(x), len(weight) // 2))
        torch.ops.sgl_kernel.silu_and_mul.default(out, functional.linear(x, weight, bias))
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        torch.ops.sgl_kernel.rmsnorm.default(out, x, weight, eps, self._chain)
        return out

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if len(x) <= MAX_TOKENS:
            self._skinny.add_norm(x, residual, weight, eps)
        else:
            torch.ops.sgl_kernel.fused_add_rmsnorm.default(x, residual, weight, eps, self._chain)
        return x, residual
