"""What the experts' products share: a step's pairs listed by expert, the activation and the sum.

A pair is a token and one of its experts. A pair's result does not depend on its place in a list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.activations import gelu
from trunkline.workers.kernels.interface import Experts

LIST_BLOCK, SUM_BLOCK = 256, 1024


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(
    ids: tl.tensor,  # [pairs]
    counts: tl.tensor,  # [experts] zeros
    lists: tl.tensor,  # [experts, tokens]
    pairs: int,
    tokens: int,
    experts: int,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair, mask=pair < pairs, other=-1)
    ours = (expert >= 0) & (expert < experts)
    place = tl.atomic_add(counts + expert, 1, mask=ours, sem="relaxed")
    tl.store(lists + expert * tokens + place, pair, mask=ours)


def list_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """[tokens, choices] -> each list's length, and the lists: [experts, tokens]."""
    counts, lists = ids.new_zeros(experts), ids.new_empty((experts, len(ids)))
    _list_pairs[(triton.cdiv(ids.numel(), LIST_BLOCK),)](
        ids, counts, lists, ids.numel(), len(ids), experts, LIST_BLOCK
    )
    return counts, lists


@triton.jit
def find_job(jobs: tl.tensor) -> tl.tuple:
    """From each expert's number of jobs, whose this program is and which of theirs.

    An expert's programs are neighbours, and those that read one block of its weights adjacent.
    """
    before = tl.cumsum(jobs) <= tl.program_id(0)
    return tl.sum(before.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(before, jobs, 0))


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, alpha: float, up_offset: float, limit: float, GELU: tl.constexpr
) -> tl.tensor:
    gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    return (gelu(gate) if GELU else gate * tl.sigmoid(alpha * gate)) * (up + up_offset)


@triton.jit
def squared_relu(up: tl.tensor) -> tl.tensor:
    up = tl.maximum(up, 0.0)
    return up * up


def activation_of(experts: Experts) -> tuple[float, float, float, bool]:
    """What `activate` ends with."""
    limit = torch.finfo(torch.float32).max if experts.limit is None else experts.limit
    return experts.alpha, experts.up_offset, limit, experts.gelu


@triton.jit
def _weighted_sum(
    results: tl.tensor,  # [pairs, HIDDEN]
    places: tl.tensor,  # [pairs] rows of `results`, or None if they are in order
    ids: tl.tensor,  # [tokens, WIDTH]
    weights: tl.tensor,
    out: tl.tensor,
    experts: int,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(WIDTH):
        pair = token * WIDTH + k
        expert = tl.load(ids + pair)
        columns = tl.where((expert >= 0) & (expert < experts), HIDDEN, 0)
        row = pair if places is None else tl.load(places + pair).to(tl.int64)
        values = tl.load(results + row * HIDDEN + column, mask=column < columns, other=0.0)
        total += values * tl.load(weights + pair)
    tl.store(out + token * HIDDEN + column, total, mask=column < HIDDEN)


def weighted_sum(
    results: Tensor, ids: Tensor, weights: Tensor, experts: int, places: Tensor | None = None
) -> Tensor:
    """From a row for each pair to one for each token."""
    (tokens, width), hidden = ids.shape, results.shape[1]
    out = results.new_empty((tokens, hidden))
    _weighted_sum[(tokens, triton.cdiv(hidden, SUM_BLOCK))](
        results, places, ids, weights, out, experts, width, hidden, SUM_BLOCK
    )
    return out
