"""The operators on a GPU: cuBLAS, sgl-kernel if it loads, and our own in Triton."""

import logging
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels import (
    activations,
    encoder,
    gating,
    norms,
    packed_attention,
    sandwich,
    skinny,
)
from trunkline.workers.kernels.experts import Pairs
from trunkline.workers.kernels.interface import (
    Activation,
    Experts,
    QuantKernels,
    Routing,
    Sequences,
)
from trunkline.workers.kernels.libraries import SGL_KERNEL
from trunkline.workers.kernels.quant_weight import QuantActivation
from trunkline.workers.kernels.quantized import block_experts
from trunkline.workers.kernels.quantized.linear import CudaQuantKernels
from trunkline.workers.kernels.routing import route
from trunkline.workers.kernels.tiles import UNTUNED, Tuning, nearest, read_tuning

OWN_NORM_TOKENS = 128  # on Hopper, up to which ours is faster than sgl-kernel's

log = logging.getLogger(__name__)


class CudaKernels:
    """Calls sgl-kernel's compiled operators directly: its wrappers may compile at run time."""

    def __init__(self, device: torch.device, *, portable: bool = False) -> None:
        """`portable` leaves out sgl-kernel even if it loads."""
        self._gpu = gpu = traits_of(device)
        self._pdl, self._hopper = gpu.pdl, gpu.hopper
        self._sgl = not portable and SGL_KERNEL.obstacle(gpu) is None
        self.quant: QuantKernels | None = CudaQuantKernels(self, gpu, sgl=self._sgl)

    def pack(self, weight: Tensor) -> Tensor:
        return weight

    def unpack(self, weight: Tensor) -> Tensor:
        return weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._hopper and (out := skinny.linear(x, weight, bias, None)) is not None:
            return out
        return functional.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "silu"
    ) -> Tensor:
        if self._hopper and (out := skinny.linear(x, weight, bias, activation)) is not None:
            return out
        return self.gate(functional.linear(x, weight, bias), activation)

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)  # in cuBLAS's epilogue

    def gate(self, x: Tensor, activation: Activation = "silu") -> Tensor:
        if not self._sgl:
            return activations.gate(x, activation, self._pdl)
        out = x.new_empty((len(x), x.shape[1] // 2))
        if activation == "gelu":
            torch.ops.sgl_kernel.gelu_tanh_and_mul.default(out, x)
        else:
            torch.ops.sgl_kernel.silu_and_mul.default(out, x)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not self._sgl:
            return norms.norm(x, weight, eps, self._pdl)
        out = torch.empty_like(x)
        torch.ops.sgl_kernel.rmsnorm.default(out, x, weight, eps, self._pdl)
        return out

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if not self._sgl or (self._hopper and len(x) <= OWN_NORM_TOKENS):
            norms.add_norm(x, residual, weight, eps, self._pdl)
        else:
            torch.ops.sgl_kernel.fused_add_rmsnorm.default(x, residual, weight, eps, self._pdl)
        return x, residual

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        return encoder.layer_norm(x, residual, weight, bias, eps)

    def sandwich_norm(
        self,
        x: Tensor,
        stream: Tensor,
        ending: Tensor,
        scale: Tensor | None,
        beginning: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        return sandwich.sandwich_norm(x, stream, ending, scale, beginning, eps, self._pdl)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return activations.soft_cap(logits, cap)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, gate_first: bool
    ) -> Tensor:
        return gating.gated_norm(x, gate, weight, eps, group, gate_first, self._pdl)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return gating.sigmoid_gate(x, gate, self._pdl)

    def rotate(self, x: Tensor, turns: Tensor) -> None:
        encoder.rotate(x, turns)

    def attend_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: Sequences,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        if self._hopper and window is None and q.shape[2] in packed_attention.HEAD_DIMS:
            return packed_attention.attend(q, k, v, sequences, scale)
        # torch's FlashAttention 2, without the cost of `varlen_attn`, which wraps this call.
        bounds, longest = sequences.bounds, sequences.longest
        out: Tensor = torch.ops.aten._flash_attention_forward.default(
            q, k, v, bounds, bounds, longest, longest, 0.0, False, False,
            scale=scale, window_size_left=window, window_size_right=window,
        )[0]  # fmt: skip
        return out.flatten(1)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        quantized: QuantActivation | None = None,
    ) -> Tensor:
        count, hidden, size = experts.down.shape
        load = self._expert_load(ids.numel(), count)
        large = self._sgl and self._hopper and load > block_experts.LEAST_LOAD
        if large and (both := block_experts.suited(experts)):
            return block_experts.run(x, quantized, ids, weights, *both)
        tiles = nearest(self._tuning, hidden, size, load)
        pairs = Pairs(ids, experts, load)
        return pairs.combine(pairs.down(pairs.up(x, tiles.up, quantized), tiles.down), weights)

    def _expert_load(self, pairs: int, experts: int) -> float:
        """By which their tiles are chosen."""
        return pairs / experts

    @cached_property
    def _tuning(self) -> Tuning:
        name = self._gpu.name
        tuning = read_tuning(name)
        if tuning is None:
            log.warning("The experts' tiles are not tuned for the %s; bench.tune does that", name)
        return tuning or UNTUNED
