"""The operators on a GPU: cuBLAS and sgl-kernel, and our own for small steps and for experts."""

import logging
from functools import cached_property

import sgl_kernel  # noqa: F401  registers torch.ops.sgl_kernel
import torch
from torch import Tensor
from torch.nn import functional

from workers.kernels import skinny
from workers.kernels.chain import can_chain
from workers.kernels.experts import Pairs
from workers.kernels.interface import Experts, PackedKernels, Routing
from workers.kernels.packed import Rounded
from workers.kernels.quantized import block_experts
from workers.kernels.quantized.linear import PackedCuda
from workers.kernels.routing import route
from workers.kernels.tiles import UNTUNED, Tuning, nearest, read_tuning

log = logging.getLogger(__name__)


class CudaKernels:
    """Calls sgl-kernel's compiled operators directly: its wrappers may compile at run time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chain = can_chain(device)
        gpu = torch.cuda.get_device_properties(device)
        self._hopper = gpu.major == 9
        capability, multiprocessors = (gpu.major, gpu.minor), gpu.multi_processor_count
        self.packed: PackedKernels | None = PackedCuda(self, capability, multiprocessors)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._hopper and (out := skinny.linear(x, weight, bias, gated=False)) is not None:
            return out
        return functional.linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._hopper and (out := skinny.linear(x, weight, bias, gated=True)) is not None:
            return out
        return self.gate(functional.linear(x, weight, bias))

    def gate(self, x: Tensor) -> Tensor:
        out = x.new_empty((len(x), x.shape[1] // 2))
        torch.ops.sgl_kernel.silu_and_mul.default(out, x)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        torch.ops.sgl_kernel.rmsnorm.default(out, x, weight, eps, self._chain)
        return out

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if self._hopper and len(x) <= skinny.NORM_TOKENS:
            skinny.add_norm(x, residual, weight, eps)
        else:
            torch.ops.sgl_kernel.fused_add_rmsnorm.default(x, residual, weight, eps, self._chain)
        return x, residual

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        rounded: Rounded | None = None,
    ) -> Tensor:
        count, hidden, size = experts.down.shape
        load = ids.numel() / count
        large = self._hopper and load > block_experts.LEAST_LOAD
        if large and (both := block_experts.suited(experts)):
            return block_experts.run(x, rounded, ids, weights, *both)
        tiles = nearest(self._tuning, hidden, size, load)
        pairs = Pairs(ids, experts)
        return pairs.combine(pairs.down(pairs.up(x, tiles.up, rounded), tiles.down), weights)

    @cached_property
    def _tuning(self) -> Tuning:
        name = torch.cuda.get_device_name(self._device)
        tuning = read_tuning(name)
        if tuning is None:
            log.warning("The experts' tiles are not tuned for the %s; bench.tune does that", name)
        return tuning or UNTUNED
