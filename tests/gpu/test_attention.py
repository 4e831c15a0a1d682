"""The GPU's attention against the plain one in float32, on steps from the real scheduler."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from shared.child import StartupError
from tests.harness.engine import job
from workers.attention.interface import AttentionLayer
from workers.attention.plain import PlainAttention
from workers.scheduler.request import Request
from workers.scheduler.scheduler import Limits, Scheduler


def make_layer(device, heads, kv_heads, dim, dtype, *, rope=True, norm=False, sinks=False, **more):
    rng = torch.Generator().manual_seed(0)
    angles = torch.arange(8192)[:, None] * torch.rand(
        (dim - more.get("latent", 0)) // 2, generator=rng
    )
    if rope:
        more["rope"] = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    for name in ("q_norm", "k_norm") * norm:
        more[name] = (1 + 0.2 * torch.randn(dim, generator=rng)).to(device, dtype)
    if sinks:
        more["sinks"] = (6 + torch.randn(heads, generator=rng)).to(device)
    scale = 2 * dim**-0.5  # sharp enough that one wrong key shows
    return AttentionLayer(0, heads, kv_heads, dim, scale, **more)


def attention_for(layer, limits, dtype, device, long_prefill=None, cache_dtype=None):
    from workers.attention.latent import LatentAttention
    from workers.attention.paged import PagedAttention

    if layer.latent:
        return LatentAttention([layer], limits, dtype, device, cache_dtype)
    return PagedAttention([layer], limits, dtype, device, long_prefill, cache_dtype)


def compare(layer, device, dtype, arrivals, step_tokens, build=attention_for, **options):
    """Run each round of prompts for a few steps. Returns the most levels of sharing seen."""
    from workers.attention.sharing import find_shared

    limits = Limits(64, 4096, 8192, step_tokens, 1000, 10**7)
    scheduler = Scheduler(limits)
    ours = build(layer, limits, dtype, device, **options)
    plain = PlainAttention([layer], limits.pages, torch.float32, device, options.get("cache_dtype"))
    if layer.q_norm is not None:
        wide = replace(layer, q_norm=layer.q_norm.float(), k_norm=layer.k_norm.float())
    else:
        wide = layer
    rng = torch.Generator(device).manual_seed(0)
    width, levels, keys = layer.heads * layer.head_dim + layer.cached_values, 0, 0
    while True:
        if arrivals and not scheduler.waiting.requests:
            for prompt in arrivals.pop(0):
                keys += 1
                scheduler.add(Request(keys, "", keys, job(prompt, 3), np.array(prompt, np.int32)))
        if not (step := scheduler.schedule()):
            return levels
        plan, table = step.plan, scheduler.rows.page_table
        levels = max(levels, len(find_shared(plan.rows, plan.starts, table)[0]))
        count = len(plan.tokens)
        qkv = torch.randn((count + 3 * (count > 8), width), generator=rng, device=device).to(dtype)
        plain.prepare(plan, table)
        expected = plain(wide, qkv[:count].float())
        ours.prepare(plan, table)
        got = ours(layer, qkv)[:count].float()  # with padding, as in a graph
        errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (0.03 if dtype == torch.bfloat16 else 0.004)
        rows = plan.sample_rows
        for row in rows[scheduler.confirm(rows, np.zeros_like(rows))[1]].tolist():
            scheduler.remove(scheduler.rows.requests[row])


def text(length, seed):
    rng = random.Random(seed)
    return [rng.randrange(1000) for _ in range(length)]


SHAPES = {
    "qwen3": dict(heads=16, kv_heads=8, dim=128, norm=True),
    "llama": dict(heads=32, kv_heads=8, dim=128),
    "odd group": dict(heads=9, kv_heads=3, dim=64),
    "sinks": dict(heads=16, kv_heads=2, dim=64, sinks=True),
    "sinks in a window": dict(heads=16, kv_heads=2, dim=64, sinks=True, window=128),
    "latent": dict(heads=16, kv_heads=1, dim=576, latent=512),
    "latent, many heads": dict(heads=128, kv_heads=1, dim=576, latent=512),
    "latent, odd heads": dict(heads=43, kv_heads=1, dim=640, latent=512),
    "latent, small": dict(heads=5, kv_heads=1, dim=288, latent=256),
    "window, odd size, no rope": dict(heads=7, kv_heads=1, dim=96, window=200, rope=False),
}


def mixed_arrivals():
    system, documents = text(1500, "system"), [text(700, n) for n in range(3)]
    questions = [system + documents[n % 3] + text(1 + 7 * n, -n) for n in range(20)]
    return [
        [text(5000, "long")],
        [text(n, n) for n in (1, 2, 7, 15, 16, 17, 63, 64, 65, 300)],
        questions[:12],
        [*questions[12:], questions[0], [*text(900, "other"), 1], [*text(900, "other"), 2]],
    ]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_mixed_split_and_cascaded_steps(device, dtype, shape):
    layer = make_layer(device, dtype=dtype, **shape)
    assert compare(layer, device, dtype, mixed_arrivals(), 2048) >= 2


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.interpretable), 100])
def test_small_steps(device, dtype, window):
    first, second = text(260, 0), text(270, 1)
    arrivals = [[first + second + [1]], [first + second + [2, 3], first + text(25, 2)], [[4], [5]]]
    layer = make_layer(device, 3, 1, 32, window=window, norm=True, sinks=True, dtype=dtype)
    assert compare(layer, device, dtype, arrivals, 300) == 2


@pytest.mark.interpretable
def test_small_steps_of_latent_attention(device, dtype):
    shared = text(260, 0)
    arrivals = [[[*shared, 1]], [[*shared, 2, 3], [*shared, 4]], [[5]]]
    layer = make_layer(device, 3, 1, 48, dtype, latent=32)
    assert compare(layer, device, dtype, arrivals, 300) == 1


@pytest.mark.parametrize("shape", ["latent", "latent, many heads"])
def test_latent_attention_through_flashinfer(device, dtype, shape):
    from workers.attention.flashinfer_latent import FlashInferLatent, suits

    def build(layer, limits, dtype, device):
        assert suits(layer, limits) and not suits(replace(layer, heads=43), limits)
        return FlashInferLatent([layer], limits, dtype, device)

    layer = make_layer(device, dtype=dtype, **SHAPES[shape])
    compare(layer, device, dtype, mixed_arrivals(), 2048, build)


@pytest.mark.parametrize(("latent", "rotated"), [(384, 64), (512, 256)])
def test_latent_sizes_that_no_kernel_takes_are_refused(device, dtype, latent, rotated):
    layer = make_layer(device, 4, 1, latent + rotated, dtype, latent=latent)
    with pytest.raises(StartupError, match="kv_lora_rank must be a power of two"):
        compare(layer, device, dtype, [], 16)


def with_scales(layer, device):
    """Far from 1 and from each other. The first head's values saturate in E4M3."""
    scales = torch.logspace(-2.3, 0.5, 2 * layer.kv_heads, device=device)
    return replace(layer, kv_scales=scales.view(2, -1).flip(0))


@pytest.mark.parametrize(
    ("shape", "cache_dtype"),
    [
        ("qwen3", torch.float8_e4m3fn),
        ("sinks in a window", torch.float8_e4m3fn),
        ("window, odd size, no rope", torch.float8_e4m3fn),
        ("odd group", torch.float8_e5m2),
    ],
    ids=str,
)
def test_an_fp8_cache_in_mixed_split_and_cascaded_steps(device, dtype, shape, cache_dtype):
    layer = with_scales(make_layer(device, dtype=dtype, **SHAPES[shape]), device)
    assert compare(layer, device, dtype, mixed_arrivals(), 2048, cache_dtype=cache_dtype) >= 2


@pytest.mark.parametrize(
    ("shape", "cache_dtype"),
    [
        ("latent", torch.float8_e4m3fn),
        ("latent, many heads", torch.float8_e4m3fn),
        ("latent, odd heads", torch.float8_e5m2),
    ],
    ids=str,
)
def test_latent_attention_with_an_fp8_cache(device, dtype, shape, cache_dtype):
    layer = make_layer(device, dtype=dtype, **SHAPES[shape])
    assert compare(layer, device, dtype, mixed_arrivals(), 2048, cache_dtype=cache_dtype) >= 2


def test_an_fp8_cache_without_scales(device, dtype):
    layer, arrivals = make_layer(device, 4, 2, 64, dtype), [[text(70, 0), [1]], [text(41, 0)]]
    compare(layer, device, dtype, arrivals, 300, cache_dtype=torch.float8_e4m3fn)


def test_long_prompts_through_flashinfer(device, dtype):
    from workers.attention.flashinfer import FlashInferPrefill, suits

    layer = make_layer(device, dtype=dtype, **SHAPES["qwen3"])
    if not suits([layer], device):
        pytest.skip("FlashInfer's prefill is used on Hopper")
    arrivals = [
        [text(40, 0), text(3, 1)],
        [text(3001, 2), text(9, 3)],
        [text(3001, 2) + text(700, 4)],
    ]
    prefill = FlashInferPrefill(layer, dtype, device, 0)
    compare(layer, device, dtype, arrivals, 1024, long_prefill=prefill)
