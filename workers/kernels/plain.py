"""The operators in torch's own terms: the CPU path, and the reference for the CUDA kernels."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.interface import (
    Activation,
    Experts,
    QuantKernels,
    Routing,
    Sequences,
)
from trunkline.workers.kernels.quant_weight import QuantActivation

_USUAL_TOKENS = 16  # of a step, for which oneDNN chooses a weight's layout


@dataclass(frozen=True)
class Blocked:
    """A bfloat16 weight in oneDNN's own layout, which torch would make anew for each product."""

    tensor: Tensor


Packed: TypeAlias = Tensor | Blocked | torch.ScriptObject


class PlainKernels:
    quant: QuantKernels | None = None

    def __init__(self, *, onednn: bool = False) -> None:
        """`onednn` is for a processor that multiplies in bfloat16."""
        self._onednn = onednn

    def pack(self, weight: Tensor) -> Any:
        """Keep a float32 weight in 16 bits where that loses nothing, as with most checkpoints.

        Decoding on a CPU is bound by reading weights. FBGEMM reads half as many bytes, widens
        them in registers, and multiplies and sums in float32.
        """
        if self._onednn and weight.dtype == torch.bfloat16:
            return Blocked(torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS))
        fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        if (
            fbgemm
            and weight.device == HOST
            and weight.dtype == torch.float32
            and _fits_float16(weight)
        ):
            return torch.ops.quantized.linear_prepack_fp16(weight, None)
        return weight

    def unpack(self, weight: Packed) -> Tensor:
        if isinstance(weight, Tensor):
            return weight
        if isinstance(weight, Blocked):
            return weight.tensor.to_dense()
        plain: Tensor = torch.ops.quantized.linear_unpack_fp16(weight)[0]
        return plain

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        if isinstance(weight, Blocked):
            product = torch.ops.mkldnn._linear_pointwise.default
            biased: Tensor = product(x, weight.tensor, bias, "none", [], "")
            return biased
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, weight)
        return out if bias is None else out.add_(bias)

    def gated_linear(
        self,
        x: Tensor,
        weight: Packed,
        bias: Tensor | None,
        activation: Activation = "silu",
    ) -> Tensor:
        return self.gate(self.linear(x, weight, bias), activation)

    def gelu_linear(self, x: Tensor, weight: Packed, bias: Tensor) -> Tensor:
        return functional.gelu(self.linear(x, weight, bias), approximate="tanh")

    def gate(self, x: Tensor, activation: Activation = "silu") -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        if activation == "gelu":
            return functional.gelu(gate, approximate="tanh").mul_(up)
        return functional.silu(gate).mul_(up)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(x, weight.shape, weight, eps)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        residual.add_(x)
        return self.norm(residual, weight, eps), residual

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        x = x if residual is None else residual.add_(x)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def sandwich_norm(
        self,
        x: Tensor,
        stream: Tensor,
        ending: Tensor,
        scale: Tensor | None,
        beginning: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        total = torch.rms_norm(x.float(), ending.shape, ending, eps).add_(stream)
        if scale is not None:
            total *= scale
        return x.copy_(torch.rms_norm(total, beginning.shape, beginning, eps)), stream.copy_(total)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, gate_first: bool
    ) -> Tensor:
        gated: Tensor = functional.silu(gate.float()).mul_(x).unflatten(1, (-1, group))
        normed = gated if gate_first else x.float().view_as(gated)
        gated *= normed.square().mean(2, keepdim=True).add_(eps).rsqrt_()
        return gated.mul_(weight.view(-1, group)).flatten(1).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(gate.sigmoid())

    def rotate(self, x: Tensor, turns: Tensor) -> None:
        (first, second), (cos, sin) = x.chunk(2, dim=2), turns[:, None].chunk(2, dim=2)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))

    def attend_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: Sequences,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        out = q.new_zeros(q.shape)
        for start, end in pairwise(sequences.bounds.tolist()):
            query, key, value = (each[None, start:end].transpose(1, 2) for each in (q, k, v))
            near = None
            if window is not None:
                near = q.new_ones(end - start, end - start, dtype=torch.bool)
                near.tril_(window).triu_(-window)
            seen = functional.scaled_dot_product_attention(query, key, value, near, scale=scale)
            out[start:end] = seen[0].transpose(0, 1)
        return out.flatten(1)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, count = logits.shape
        logits = logits.float()
        scores = logits.softmax(1) if routing.score == "softmax" else logits.sigmoid()
        merit = scores if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            grouped = merit.view(tokens, routing.groups, -1)
            best = grouped.topk(routing.group_best).values.sum(2).topk(routing.top_groups).indices
            shut = best.new_ones((tokens, routing.groups), dtype=torch.bool).scatter_(1, best, 0)
            merit = grouped.masked_fill(shut[..., None], -math.inf).flatten(1)
        ids = merit.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20  # every sigmoid may have underflowed
        weights *= routing.scale
        if routing.shared:
            shared = torch.arange(count, count + routing.shared, device=ids.device)
            ids = torch.cat([ids, shared.expand(tokens, -1)], dim=1)
            weights = functional.pad(weights, (0, routing.shared), value=1)
        return ids.int(), weights

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        quantized: QuantActivation | None = None,
    ) -> Tensor:
        assert isinstance(experts.gate_up, Tensor) and isinstance(experts.down, Tensor)
        ids = ids.flatten()
        pairs = ids.argsort(stable=True)
        pairs = pairs[((ids >= 0) & (ids < len(experts.down)))[pairs]]  # of token and expert
        out = torch.zeros_like(x, dtype=torch.float32)
        if len(pairs):
            runs = torch.stack(ids[pairs].unique_consecutive(return_counts=True)).tolist()
            tokens = pairs // weights.shape[1]
            features = _grouped(x[tokens], runs, experts.gate_up, experts.gate_up_bias)
            active = _activate(features.float(), experts)
            results = _grouped(active.to(x.dtype), runs, experts.down, experts.down_bias)
            out.index_add_(0, tokens, results * weights.flatten()[pairs, None])
        return out.to(x.dtype)


def _activate(features: Tensor, experts: Experts) -> Tensor:
    if not experts.gated:
        return features.relu().square()
    gate, up = features.chunk(2, dim=1)
    if experts.gelu:
        return functional.gelu(gate, approximate="tanh") * up
    if experts.limit is not None:
        gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
    return gate * torch.sigmoid(experts.alpha * gate) * (up + experts.up_offset)


def _grouped(x: Tensor, runs: list[list[int]], stack: Tensor, biases: Tensor | None) -> Tensor:
    """Each run of rows through its expert's layer. `runs` lists the experts, then the lengths."""
    experts, lengths = runs
    return torch.cat(
        [
            functional.linear(rows, stack[expert], None if biases is None else biases[expert])
            for expert, rows in zip(experts, x.split_with_sizes(lengths), strict=True)
        ]
    )


def _fits_float16(weight: Tensor) -> bool:
    """Whether float16 moves the matrix by less than one rounding to float32 would.

    It holds every bfloat16 value from 2^-17 to 2^16 exactly, and smaller ones to within 2^-25.
    """
    blocks = weight.flatten().split(1 << 16)  # small enough to stay in the cache
    error = torch.stack([torch.dist(block, block.half().float()) for block in blocks]).norm()
    return bool(error <= weight.norm() * 2**-24)
