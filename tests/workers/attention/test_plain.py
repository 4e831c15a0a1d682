"""Batched, paged attention against the formula, one span at a time."""

import numpy as np
import pytest
import torch

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention import plain
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.runner.plain import batch_of
from trunkline.workers.scheduler.plan import Plan

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 8


def ints(values):
    return np.asarray(values, np.int32)


class Requests:
    """Rows with scattered pages, and random projections for each of their positions."""

    def __init__(self, lengths, window=None, gap=0):
        self.layer = AttentionLayer(0, HEADS, CacheSpec(KV_HEADS, HEAD_DIM, window), scale=0.3)
        needed = [-(-length // PAGE_SIZE) for length in lengths]
        pages = iter(np.random.default_rng(0).permutation(sum(needed)) + 1)
        self.table = np.zeros((len(lengths), max(needed)), np.int32)
        for row, count in enumerate(needed):
            self.table[row, :count] = [next(pages) for _ in range(count)]
        rng = torch.Generator().manual_seed(0)
        width = (HEADS + 2 * KV_HEADS) * HEAD_DIM
        self.qkv = [torch.randn(length, width, generator=rng) for length in lengths]
        # A page's last owner may have left anything behind, and a masked NaN is still a NaN.
        size = PAGE_SIZE * self.layer.cache.values
        pages = torch.full((sum(needed) + 1, gap + size), torch.nan)[:, gap:]
        cache = LayerCache(
            pages.unflatten(1, (PAGE_SIZE, -1)), torch.tensor(self.table), self.table, 0
        )
        self.attention = plain.PlainAttention([self.layer], {0: cache})

    def fork(self, parent, row, tokens):
        """Give `row` the parent's first tokens, in the parent's pages."""
        self.table[row, : tokens // PAGE_SIZE] = self.table[parent, : tokens // PAGE_SIZE]
        self.qkv[row][:tokens] = self.qkv[parent][:tokens]

    def step(self, spans):
        rows, starts, counts = map(ints, zip(*spans, strict=True))
        positions = ints([at for _, start, count in spans for at in range(start, start + count)])
        plan = Plan(rows, starts, counts, np.zeros_like(positions), positions, ints([]), ints([]))
        self.attention.prepare(plan)
        qkv = torch.cat([self.qkv[row][start : start + count] for row, start, count in spans])
        return batch_of(plan, self.attention, qkv.device).attend(self.layer, qkv)

    def check(self, spans):
        expected = torch.cat([self.formula(*span) for span in spans])
        torch.testing.assert_close(self.step(spans), expected, atol=1e-5, rtol=0)

    def formula(self, row, start, count):
        heads = self.qkv[row][: start + count].unflatten(1, (-1, HEAD_DIM))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
        age = torch.arange(start, start + count)[:, None] - torch.arange(start + count)
        seen = (age >= 0) & (age < (self.layer.cache.window or start + count))
        scores = torch.einsum("qhd,khd->hqk", q[start:], k) * self.layer.scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


@pytest.mark.parametrize(("window", "gap"), [(None, 0), (None, 48), (1, 0), (17, 512), (200, 0)])
def test_random_mixed_steps_match_the_formula(window, gap):
    rng = np.random.default_rng(1)
    lengths = [1, 16, 17, 40, 41, 90, 300, 301, 900]
    requests = Requests(lengths, window, gap)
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


@pytest.mark.parametrize(("window", "gap"), [(None, 0), (None, 48), (1100, 0)])
def test_spans_after_nested_prefixes_match_the_formula(window, gap):
    rng = np.random.default_rng(2)
    forks = [(0, 1024)] * 7 + [(0, 1600)] * 3 + [(1, 1312)] * 2 + [(0, 512)]
    requests = Requests([2000] * (len(forks) + 1), window, gap)
    requests.step([(0, 0, 1700)])
    done = [1700]
    for row, (parent, tokens) in enumerate(forks, 1):
        requests.fork(parent, row, tokens)
        own = 300 if row == 1 else int(rng.choice([1, 20, 200]))
        requests.step([(row, tokens, own)])
        done.append(tokens + own)
    done = np.array(done)
    for step in range(12):
        rows = rng.permutation(len(done))[: rng.integers(2, len(done) + 1)]
        counts = rng.choice([1, 1, 1, 5, 32, 33] if step % 2 else [1], len(rows))
        requests.check(list(zip(rows, done[rows], counts, strict=True)))
        done[rows] += counts


def test_choices_of_a_long_prompt_read_it_once(monkeypatch):
    choices, prompt = 32, 2048
    requests = Requests([prompt + 8] * choices)
    requests.step([(0, 0, prompt)])
    for row in range(1, choices):
        requests.fork(0, row, prompt)
    requests.step([(row, prompt, 7) for row in range(choices)])

    keys, attend = [], plain.scaled_dot_product_attention

    def counting(q, k, *others, **options):
        keys.append(k.shape[0] * k.shape[2])
        return attend(q, k, *others, **options)

    monkeypatch.setattr(plain, "scaled_dot_product_attention", counting)
    requests.check([(row, prompt + 7, 1) for row in reversed(range(choices))])
    assert keys == [prompt + 8 * choices]
