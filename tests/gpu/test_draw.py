"""The fused draw gives the plain one's very tokens, and the formula's distribution."""

import numpy as np
import pytest
import torch

from tests.harness.sampling import FILTERS, assert_follows_formula, make_draws
from workers.sampling.adjustments import TOO_EARLY
from workers.sampling.draw import NO_TOKEN, plain_draw

EDGES = [
    dict(temperature=0.0),
    dict(temperature=1e-5),
    dict(temperature=1e30, top_p=0.5),
    dict(top_k=1),
    dict(top_k=3000, top_p=0.99),
    dict(top_p=0.0),
    dict(min_p=1.0),
]


def both(logits, draws, masks):
    from workers.kernels.draw import fused_draw

    results = []
    for draw in (fused_draw, plain_draw):
        last = torch.full((len(draws),), 7, dtype=torch.int32, device=logits.device)
        results.append(draw(logits, draws, masks, last).cpu())
        assert torch.equal(last.cpu(), results[-1].clamp(min=0))
    return results


@pytest.mark.interpretable
@pytest.mark.parametrize("adjusted", [False, True])
def test_same_tokens_as_the_plain_draw(device, dtype, adjusted):
    vocab, each = (128256, 24) if device.type == "cuda" else (5003, 2)
    draws = np.concatenate([make_draws(each, seed=n, **f) for n, f in enumerate(FILTERS + EDGES)])
    draws["row"] = np.arange(len(draws))
    draws["mask"][::2] = np.arange(len(draws[::2])) % 3
    rng = torch.Generator().manual_seed(0)
    logits = (torch.randn((len(draws), vocab), generator=rng) * 3).to(device, dtype)
    if adjusted:
        logits = logits.float()
        logits[:, ::5] += TOO_EARLY
    masks = torch.randint(-(2**31), 2**31, (3, -(-vocab // 32)), generator=rng).int()
    masks[1, 1:] = 0  # fewer tokens than top-k
    masks[2] = 0
    fused, plain = both(logits, draws, masks.to(device))
    assert (plain == NO_TOKEN).sum() == (draws["mask"] == 2).sum()
    # Rounding may move the edge of a nucleus, or a near tie.
    assert (fused != plain).sum() <= len(draws) // 100


@pytest.mark.interpretable
def test_logits_that_are_not_numbers_draw_nothing(device, dtype):
    logits = torch.full((2, 100), float("nan"), dtype=dtype, device=device)
    logits[1] = float("inf")
    for tokens in both(logits, make_draws(2, top_p=0.5, top_k=3), None):
        assert tokens.tolist() == [NO_TOKEN] * 2


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_formula(device, filters):
    from workers.kernels.draw import fused_draw

    logits = torch.randn(128256, generator=torch.Generator().manual_seed(0)) * 4
    assert_follows_formula(fused_draw, logits.to(device), filters, 30000)
