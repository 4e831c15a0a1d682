"""Fills in the input tokens that the device has sampled and the host has not seen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _resolve(
    tokens: tl.tensor, last_tokens: tl.tensor, out: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + index, mask=index < count, other=0)
    sampled = tl.load(last_tokens + (-1 - token), mask=token < 0)
    tl.store(out + index, tl.where(token < 0, sampled, token), mask=index < count)


def resolve_tokens(tokens: Tensor, last_tokens: Tensor) -> Tensor:
    """`tokens`, with each `~cell` replaced by that cell's token."""
    out = torch.empty_like(tokens)
    _resolve[(triton.cdiv(len(tokens), BLOCK),)](tokens, last_tokens, out, len(tokens), BLOCK)
    return out
