"""From router logits to each token's experts, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.interface import Routing

TAKEN = tl.constexpr(-float("inf"))
SHUT_OUT = tl.constexpr(-1e30)  # above TAKEN, so that no expert is ever chosen twice


@triton.jit
def _first_best(values: tl.tensor, index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), index, BLOCK))


@triton.jit
def _route(
    logits: tl.tensor,  # [tokens, EXPERTS]
    bias: tl.tensor,  # [EXPERTS] or None
    ids: tl.tensor,  # [tokens, TOP_K + SHARED]
    weights: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    raw = tl.load(logits + token * EXPERTS + expert, mask=real, other=0.0).to(tl.float32)
    raw = tl.where(tl.abs(raw) < 1e30, raw, 0.0)  # a graph's padding may hold anything
    if SIGMOID:
        scores = tl.sigmoid(raw)
    else:
        raw = tl.where(real, raw, TAKEN)
        scores = tl.exp(raw - tl.max(raw))
        scores /= tl.sum(scores)
    rank = scores
    if bias is not None:
        rank += tl.load(bias + expert, mask=real, other=0.0)
    rank = tl.where(real, rank, TAKEN)

    if TOP_GROUPS < GROUPS:
        group = expert // (EXPERTS // GROUPS)
        worth = tl.full([BLOCK], TAKEN, tl.float32)  # each expert holds its group's
        for each in range(GROUPS):
            members = tl.where(group == each, rank, TAKEN)
            value = tl.max(members)
            if GROUP_BEST == 2:
                value += tl.max(
                    tl.where(expert == _first_best(members, expert, BLOCK), TAKEN, members)
                )
            worth = tl.where(group == each, value, worth)
        for _ in range(TOP_GROUPS):
            worth = tl.where(group == _first_best(worth, group, BLOCK), TAKEN, worth)
        rank = tl.where(worth == TAKEN, rank, SHUT_OUT)

    place = tl.arange(0, BLOCK_OUT)
    chosen, weight = EXPERTS - TOP_K + place, tl.zeros([BLOCK_OUT], tl.float32)
    for k in range(TOP_K):
        best = _first_best(rank, expert, BLOCK)
        rank = tl.where(expert == best, TAKEN, rank)
        chosen = tl.where(place == k, best, chosen)
        weight = tl.where(place == k, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
    if RENORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    cells, inside = token * (TOP_K + SHARED) + place, place < TOP_K + SHARED
    tl.store(ids + cells, chosen, mask=inside)
    tl.store(weights + cells, tl.where(place < TOP_K, weight * scale, 1.0), mask=inside)


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    (tokens, experts), width = logits.shape, routing.top_k + routing.shared
    ids = logits.new_empty((tokens, width), dtype=torch.int32)
    weights = logits.new_empty((tokens, width), dtype=torch.float32)
    _route[(tokens,)](
        logits,
        bias,
        ids,
        weights,
        routing.scale,
        EXPERTS=experts,
        TOP_K=routing.top_k,
        SHARED=routing.shared,
        SIGMOID=routing.score == "sigmoid",
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_BEST=routing.group_best,
        RENORMALIZE=routing.renormalize,
        BLOCK=triton.next_power_of_2(experts),
        BLOCK_OUT=triton.next_power_of_2(width),
        num_warps=1,  # a warp reduces without shared memory
    )
    return ids, weights
