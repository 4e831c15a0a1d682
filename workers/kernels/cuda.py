"""The operators on a GPU: cuBLAS and sgl-kernel, and our own for steps of a few tokens."""

import sgl_kernel  # noqa: F401  registers torch.ops.sgl_kernel
import torch
from torch import Tensor
from torch.nn import functional

from workers.kernels import skinny
from workers.kernels.chain import can_chain


class CudaKernels:
    """Calls sgl-kernel's compiled operators directly: its wrappers may compile at run time."""

    def __init__(self, device: torch.device) -> None:
        self._chain = can_chain(device)
        self._skinny = torch.cuda.get_device_capability(device)[0] == 9

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._skinny and (out := skinny.linear(x, weight, bias, gated=False)) is not None:
            return out
        return functional.linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._skinny and (out := skinny.linear(x, weight, bias, gated=True)) is not None:
            return out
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
        if self._skinny and len(x) <= skinny.NORM_TOKENS:
            skinny.add_norm(x, residual, weight, eps)
        else:
            torch.ops.sgl_kernel.fused_add_rmsnorm.default(x, residual, weight, eps, self._chain)
        return x, residual
