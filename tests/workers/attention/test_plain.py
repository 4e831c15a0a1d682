"""Batched, paged attention against the formula, one span at a time."""

import numpy as np
import pytest
import torch

from shared.pages import PAGE_SIZE
from workers.attention import plain
from workers.attention.interface import AttentionLayer
from workers.scheduler.plan import Plan

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 8


def ints(values):
    return np.asarray(values, np.int32)


class Requests:
    """Rows with scattered pages, and random projections for each of their positions."""

    def __init__(self, lengths, window=None):
        self.layer = AttentionLayer(0, HEADS, KV_HEADS, HEAD_DIM, scale=0.3, window=window)
        needed = [-(-length // PAGE_SIZE) for length in lengths]
        pages = iter(np.random.default_rng(0).permutation(sum(needed)) + 1)
        self.table = np.zeros((len(lengths), max(needed)), np.int32)
        for row, count in enumerate(needed):
            self.table[row, :count] = [next(pages) for _ in range(count)]
        rng = torch.Generator().manual_seed(0)
        width = (HEADS + 2 * KV_HEADS) * HEAD_DIM
        self.qkv = [torch.randn(length, width, generator=rng) for length in lengths]
        self.attention = plain.PlainAttention(
            [self.layer], sum(needed) + 1, torch.float32, torch.device("cpu")
        )
        # A page's last owner may have left anything behind, and a masked NaN is still a NaN.
        self.attention._caches[0].fill_(torch.nan)

    def step(self, spans):
        rows, starts, counts = map(ints, zip(*spans, strict=True))
        positions = ints([at for _, start, count in spans for at in range(start, start + count)])
        pages = self.table[rows.repeat(counts), positions // PAGE_SIZE]
        plan = Plan(
            rows=rows,
            starts=starts,
            counts=counts,
            tokens=np.zeros_like(positions),
            positions=positions,
            slots=pages * PAGE_SIZE + positions % PAGE_SIZE,
            sample_rows=ints([]),
            sample_tokens=ints([]),
            page_edits=ints([[], [], []]),
            page_copies=ints([[], []]),
        )
        self.attention.prepare(plan, self.table)
        qkv = torch.cat([self.qkv[row][start : start + count] for row, start, count in spans])
        return self.attention(self.layer, qkv)

    def check(self, spans):
        expected = torch.cat([self.formula(*span) for span in spans])
        torch.testing.assert_close(self.step(spans), expected, atol=1e-5, rtol=0)

    def formula(self, row, start, count):
        heads = self.qkv[row][: start + count].unflatten(1, (-1, HEAD_DIM))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
        age = torch.arange(start, start + count)[:, None] - torch.arange(start + count)
        seen = (age >= 0) & (age < (self.layer.window or start + count))
        scores = torch.einsum("qhd,khd->hqk", q[start:], k) * self.layer.scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


@pytest.mark.parametrize("window", [None, 1, 17, 200])
def test_random_mixed_steps_match_the_formula(window):
    rng = np.random.default_rng(1)
    lengths = [1, 16, 17, 40, 41, 90, 300, 301, 900]
    requests = Requests(lengths, window)
    done = np.zeros(len(lengths), int)
    while (left := lengths - done).any():
        rows = rng.permutation(np.flatnonzero(left))
        counts = np.minimum(rng.choice([1, 1, 1, 3, 4, 13, 128, 129, 270], len(rows)), left[rows])
        requests.check(list(zip(rows, done[rows], counts, strict=True)))
        done[rows] += counts


def test_an_uneven_step_takes_few_calls_and_little_padding(monkeypatch):
    lengths = [3000, *range(20, 80), 250]
    requests = Requests(lengths)
    requests.step([(row, 0, length - 1) for row, length in enumerate(lengths[:-1])])
    spans = [(row, length - 1, 1) for row, length in enumerate(lengths[:-1])] + [(61, 0, 250)]

    scores, attend = [], plain.scaled_dot_product_attention

    def counting(q, k, *others, **options):
        scores.append(q.shape[:3].numel() * k.shape[2] // HEADS)
        return attend(q, k, *others, **options)

    monkeypatch.setattr(plain, "scaled_dot_product_attention", counting)
    requests.check(spans)
    assert len(scores) <= 5
    assert sum(scores) < 1.25 * sum(count * (start + count) for _, start, count in spans)
