"""What lies between an encoder's products: LayerNorm, and RoPE without a cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _layer_norm(
    x: tl.tensor, residual: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    eps: float, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    values = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + cells, values, mask=inside)
    values = tl.where(inside, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    values *= tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + cells, values, mask=inside)


def layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    tokens, size = x.shape
    out, block = torch.empty_like(x), triton.next_power_of_2(size)
    warps = 8 if block > 2048 else 4
    _layer_norm[tokens,](x, residual, out, weight, bias, eps, size, block, num_warps=warps)
    return out


@triton.jit
def _rotate(
    x: tl.tensor, turns: tl.tensor, stride: int, HEADS: tl.constexpr, PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, PAIR_BLOCK)[None, :]
    own = turns + token * 2 * PAIRS + pair
    cos = tl.load(own, mask=pair < PAIRS, other=0.0)
    sin = tl.load(own + PAIRS, mask=pair < PAIRS, other=0.0)
    cells, inside = x + token * stride + head * 2 * PAIRS + pair, (head < HEADS) & (pair < PAIRS)
    first = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(cells + PAIRS, mask=inside, other=0.0).to(tl.float32)
    tl.store(cells, first * cos - second * sin, mask=inside)
    tl.store(cells + PAIRS, second * cos + first * sin, mask=inside)


def rotate(x: Tensor, turns: Tensor) -> None:
    tokens, heads, size = x.shape
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _rotate[tokens,](x, turns, x.stride(0), heads, size // 2, *blocks)
