"""A layer's output times a gate from its input projection, in place."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.pdl import dependent, let_next_start, wait

VALUES = 1024  # of a program, unless a norm's group is larger


@triton.jit
def _gate(
    x: tl.tensor,  # [tokens, WIDTH]
    gate: tl.tensor,  # the same, with rows GATE_STRIDE apart
    weight: tl.tensor,  # [WEIGHTS] of the norm; None for a plain sigmoid
    eps: float,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GROUP: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    first = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * GROUP
    inside, cells = (d < GROUP) & (first + d < WIDTH), x + token * WIDTH + first + d
    if weight is not None:
        scales = tl.load(weight + first % WEIGHTS + d, mask=inside)
    wait(PDL)
    y = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    z = tl.load(gate + token * GATE_STRIDE + first + d, mask=inside, other=0.0).to(tl.float32)
    if weight is None:
        y *= tl.sigmoid(z)
    else:
        gated = y * z * tl.sigmoid(z)
        normed = gated if GATE_FIRST else y
        y = gated * tl.rsqrt(tl.sum(normed * normed, 1) / GROUP + eps)[:, None] * scales
    tl.debug_barrier()  # of a small block, several warps hold one value
    tl.store(cells, y, mask=inside)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, gate_first: bool, pdl: bool
) -> Tensor:
    block = triton.next_power_of_2(group)
    groups, warps = max(VALUES // block, 1), min(max(block // VALUES, 1) * 4, 16)
    _gate[len(x), triton.cdiv(x.shape[1], groups * group)](
        x, gate, weight, eps, gate.stride(0), x.shape[1], len(weight), group, gate_first, groups,
        block, pdl, num_warps=warps, **dependent(pdl),
    )  # fmt: skip
    return x


def sigmoid_gate(x: Tensor, gate: Tensor, pdl: bool) -> Tensor:
    _gate[len(x), triton.cdiv(x.shape[1], VALUES)](
        x, gate, None, 0.0, gate.stride(0), x.shape[1], 0, VALUES, False, 1, VALUES, pdl,
        **dependent(pdl),
    )  # fmt: skip
    return x
