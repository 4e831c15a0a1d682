"""The GPU's recurrent layers against the plain ones in float32, on a cache full of NaN."""

import math
import random

import numpy as np
import pytest
import torch

from trunkline.shared.child import StartupError
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.recurrent.layer import RecurrentLayer, Scan
from trunkline.workers.attention.recurrent.plain import PlainRecurrence
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kv_cache.cache import StateCache
from trunkline.workers.kv_cache.spec import StateSpec
from trunkline.workers.kv_cache.state import MOST_DRAFTS, StateLayout
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan

PLANES = 3


def make_layer(device, dtype, heads=0, key_heads=0, k=0, v=0, *, delta=False, taps=4, channels=0):
    rng = torch.Generator().manual_seed(0)
    spec = StateSpec(channels or 2 * key_heads * k + heads * v, taps, heads, key_heads, k, v)

    def noise(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=rng).to(device, dtype)

    rates = -torch.logspace(-3, 1.2, heads, device=device)
    limits, skip = ((0.0, math.inf), None) if delta else ((0.1, 1.5), noise(heads))
    scan = Scan(delta, rates, noise(heads), limits, skip) if heads else None
    bias = None if delta else noise(spec.channels, dtype=dtype)
    return RecurrentLayer(0, spec, noise(taps, spec.channels, dtype=dtype) / 2, bias, scan)


def scattered_cache(spec, dtype, rows, device):
    width = 5 * 1024 if spec.key_dim != 128 else 2**16  # which a tile straddles, or not
    layout = StateLayout.of(spec, dtype, 1, width)
    pages = -(-layout.end // (PLANES * width))
    table = np.random.default_rng(0).permutation(rows * pages).astype(np.int32).reshape(rows, -1)
    run = torch.full((PLANES, rows * pages, width), 0xFF, dtype=torch.uint8, device=device)
    return StateCache(run, torch.from_numpy(table).to(device), table, layout)


def compare(layer, device, dtype, steps):
    """A step gives each row's tokens, and how many of those are then taken back."""
    from trunkline.workers.attention.recurrent.cuda import CudaRecurrence

    spec, rows = layer.state, 1 + max(row for step in steps for row in step)
    limits = Limits(rows, 0, 0, 4096, 0, 0)
    ours = CudaRecurrence([layer], [scattered_cache(spec, dtype, rows, device)], limits)
    plain = PlainRecurrence([layer], [scattered_cache(spec, torch.float32, rows, device)])
    rng, lengths = torch.Generator(device).manual_seed(0), np.zeros(rows, np.int32)
    for step in steps:
        own, (counts, rejected) = np.array([*step], np.int32), np.array([*step.values()]).T
        count, none = counts.sum(), np.empty(0, np.int32)
        for each in (ours, plain):
            each.prepare(Plan(own, lengths[own], counts, none, none, none, none))
        lengths[own] += counts - rejected
        shape = count + 3 * (count > 8), 16 + spec.channels + 2 * spec.heads
        x = torch.randn(shape, generator=rng, device=device)
        x[:, : spec.channels // 3] += 1  # like keys make the updates depend on each other
        x = x.to(dtype)[:, 16:]
        got, expected = ours(layer, x)[:count].float(), plain(layer, x[:count].float())
        sizes = expected.norm(dim=1)
        errors = (got - expected).norm(dim=1) / sizes.clamp(min=sizes.mean())
        assert errors.max() < (0.03 if dtype == torch.bfloat16 else 0.004), step


def random_steps(rows, count):
    rng, lengths, steps = random.Random(0), [0] * rows, []
    for _ in range(count):
        steps.append(step := {})
        for row in rng.sample(range(rows), rng.choice([1, rows])):
            drafts = min(rng.randint(0, MOST_DRAFTS), ~lengths[row] % PAGE_SIZE)
            drafted = 1 + drafts, rng.randint(0, drafts)
            prompt = rng.choice([2, 3, 15, 16, 17, 63, 64, 65, 200]), 0
            step[row] = tokens, rejected = rng.choice([(1, 0), drafted, prompt])
            lengths[row] += tokens - rejected
    return [*steps, {0: (2000, 0), 1: (1, 0)}, *[{0: (1, 0)}] * 40]


SHAPES = {
    "qwen3.5": dict(heads=32, key_heads=16, k=128, v=128, delta=True),
    "odd delta rule": dict(heads=9, key_heads=3, k=16, v=48, delta=True, taps=2),
    "granite": dict(heads=48, key_heads=1, k=128, v=32),
    "nemotron": dict(heads=16, key_heads=2, k=256, v=64),
    "lfm2": dict(channels=1100, taps=3),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_prompts_decodes_and_rejected_drafts(device, dtype, shape):
    compare(make_layer(device, dtype, **shape), device, dtype, random_steps(9, 40))


@pytest.mark.interpretable
@pytest.mark.parametrize("delta", [True, False])
def test_small_steps(device, dtype, delta):
    steps = [{0: (5, 0), 1: (15, 0)}, {1: (1, 0), 0: (78, 0)}, {0: (4, 2), 1: (2, 1)}]
    steps.append({0: (1, 0), 1: (16, 0)})
    steps.append({1: (1, 0)})
    compare(make_layer(device, dtype, 2, 1, 16, 16, delta=delta), device, dtype, steps)


def test_a_shape_that_the_kernels_lack_is_refused(device, dtype):
    with pytest.raises(StartupError, match="has 4, 24 and 16"):
        compare(make_layer(device, dtype, 1, 1, 24, 16), device, dtype, [{0: (1, 0)}])


@pytest.mark.interpretable
@pytest.mark.parametrize(("group", "weights", "first"), [(48, 48, False), (600, 1200, True)])
def test_gates(device, dtype, group, weights, first):
    from trunkline.workers.kernels import gating

    rng, pdl, plain = torch.Generator(device).manual_seed(0), device.type == "cuda", PlainKernels()
    x, wide, weight = (
        torch.randn(shape, generator=rng, device=device).to(dtype)
        for shape in ((3, 1200), (3, 1300), (weights,))
    )
    arguments = wide[:, :1200], weight, 0.1, group, first
    ours = gating.gated_norm(x.clone(), *arguments, pdl)
    torch.testing.assert_close(ours, plain.gated_norm(x, *arguments), rtol=0.02, atol=1e-3)
    ours = gating.sigmoid_gate(x.clone(), arguments[0], pdl)
    torch.testing.assert_close(ours, plain.sigmoid_gate(x, arguments[0]), rtol=0.02, atol=1e-3)
