"""The GPU's attention against the plain one in float32, on steps from the real scheduler."""

import random
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from tests.harness.cache import Attention, cache_for
from tests.harness.engine import job
from trunkline.shared.child import StartupError
from trunkline.workers.attention.forward_batch import Lookahead
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


def make_layer(device, heads, kv_heads, dim, dtype, *, rope=True, norm=False, sinks=False, **more):
    rng = torch.Generator().manual_seed(0)
    rotated = more.pop("rotated", dim - more.get("latent", 0))
    angles = torch.arange(8192)[:, None] * torch.rand(rotated // 2, generator=rng)
    if rope:
        more["rope"] = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    for name in ("q_norm", "k_norm") * norm:
        more[name] = (1 + 0.2 * torch.randn(dim, generator=rng)).to(device, dtype)
    if sinks:
        more["sinks"] = (6 + torch.randn(heads, generator=rng)).to(device)
    scale = 2 * dim**-0.5  # sharp enough that one wrong key shows
    if more.pop("tuned", False):
        more["q_scales"] = (0.5 + torch.rand(8192, generator=rng)).to(device)
    kept = more.pop("window", None), more.pop("latent", 0), more.pop("chunked", False)
    spec = CacheSpec(kv_heads, dim, *kept)
    return AttentionLayer(0, heads, spec, scale, **more)


def attention_for(layers, caches, limits, dtype):
    from trunkline.workers.attention.latent import PagedLatentAttention
    from trunkline.workers.attention.paged import PagedAttention

    kind = PagedLatentAttention if layers[0].cache.latent else PagedAttention
    return kind(layers, caches, limits, dtype)


def in_float32(layer):
    norms = {"q_norm": layer.q_norm, "k_norm": layer.k_norm}
    return replace(layer, **{name: x.float() for name, x in norms.items() if x is not None})


def reading(layer):
    """A layer with other queries, over this one's keys and values."""
    return replace(layer, stores=False, k_norm=None, v_norm=False)


def padded(batch, count):
    """As in a graph."""
    names = "positions", "rows", "cache_positions"
    return replace(batch, **{n: pad(getattr(batch, n), (0, count), value=-1) for n in names})


def looking_ahead(batch, plan, blocks):
    last = plan.positions.copy()
    for start, end in blocks:
        last[(start <= last) & (last < end)] = end - 1
    last_seen = torch.from_numpy(last).to(batch.rows.device)
    return replace(batch, lookahead=Lookahead(last_seen, windowed_only=False)) if blocks else batch


def compare(
    layers, device, dtype, arrivals, step_tokens, build=attention_for, cache_dtype=None, blocks=()
):
    """Run each round of prompts for a few steps. Returns the most levels of sharing seen."""
    from trunkline.workers.attention.sharing import find_shared
    from trunkline.workers.kv_cache.kernels import CudaPageOperators

    layers = layers if isinstance(layers, list) else [layers]
    storing = accumulate(int(layer.stores) for layer in layers)  # the others read the last of these
    network = [replace(layer, index=n - 1) for n, layer in zip(storing, layers, strict=True)]
    layers = [layer for layer in network if layer.stores]
    specs, sizes = (
        [layer.cache for layer in layers],
        Limits(64, 4096, 8192, step_tokens, 999, 10**7),
    )
    cache, limits = cache_for(specs, cache_dtype or dtype, sizes, device, CudaPageOperators())
    if not specs[0].latent:  # a page that held a recurrent state may have any bytes
        cache.runs[0].fill_(0xFF)
    ours = Attention(layers, cache, partial(build, limits=limits, dtype=dtype))
    plain = Attention(layers, cache_for(specs, cache_dtype or torch.float32, sizes, device)[0])
    scheduler, rng, levels, keys = Scheduler(limits), torch.Generator(device).manual_seed(0), 0, 0
    while True:
        if arrivals and not scheduler.waiting.requests:
            for prompt in arrivals.pop(0):
                keys += 1
                tokens = np.array(prompt, np.int32)
                scheduler.add(Request(keys, "", keys, job(prompt, 3), tokens, blocks=blocks))
        if not (step := scheduler.schedule()):
            return levels
        plan, count = step.plan, len(step.plan.tokens)
        if not limits.windows[0]:
            shared, _ = find_shared(plan.rows, plan.starts, scheduler.tables.table[0])
            levels = max(levels, len(shared))
        wide, batch = plain.begin(step), padded(ours.begin(step), 3 * (count > 8))
        wide, batch = (looking_ahead(each, plan, blocks) for each in (wide, batch))
        for layer in network:
            width = layer.heads * layer.cache.head_dim + layer.cache.values * layer.stores
            shape = len(batch.rows), width
            qkv = torch.randn(shape, generator=rng, device=device).to(dtype)
            expected = wide.attend(in_float32(layer), qkv[:count].float())
            got, padding = batch.attend(layer, qkv).float().tensor_split([count])
            assert layer.cache.latent or not padding.any()  # or each would have its own experts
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
    "qwen3.5": dict(heads=16, kv_heads=4, dim=256, rotated=64, norm=True),
    "llama": dict(heads=32, kv_heads=8, dim=128),
    "gemma 2": dict(heads=16, kv_heads=8, dim=256, soft_cap=3.0),
    "gemma 4": dict(heads=32, kv_heads=4, dim=512, norm=True, v_norm=True),
    "gemma 4, small": dict(heads=8, kv_heads=1, dim=512, norm=True, v_norm=True),
    "gemma 4 in a window": dict(heads=32, kv_heads=16, dim=256, window=1024, v_norm=True),
    "llama 4": dict(heads=40, kv_heads=8, dim=128, window=1000, chunked=True, tuned=True),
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
    assert compare(layer, device, dtype, mixed_arrivals(), 2048) >= 2 * ("window" not in shape)


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.interpretable), 100, 580])
def test_small_steps(device, dtype, window):
    first, second = text(260, 0), text(270, 1)
    arrivals = [[first + second + [1]], [first + second + [2, 3], first + text(25, 2)], [[4], [5]]]
    layer = make_layer(
        device, 3, 1, 32, rotated=12, window=window, norm=True, sinks=True, dtype=dtype
    )
    assert compare(layer, device, dtype, arrivals, 300) == (0 if window else 2)


@pytest.mark.interpretable
def test_chunks_caps_and_layers_that_read_anothers_cache(device, dtype):
    options = dict(window=24, chunked=True, soft_cap=2.0, tuned=True, norm=True, v_norm=True)
    layer = make_layer(device, 2, 1, 32, dtype, **options)
    compare([layer, reading(layer)], device, dtype, [[text(47, 0)], [[*text(23, 0), 1]]], 32)


@pytest.mark.interpretable
def test_layers_of_two_sizes_and_windows_share_one_pool(device, dtype):
    """The two small layers lie side by side, in the place of a large one."""
    small, large = (
        make_layer(device, 1, 1, 16, dtype),
        make_layer(device, 1, 1, 32, dtype, window=20),
    )
    arrivals = [[text(70, 0)], [[*text(55, 0), 1]]]
    compare([small, large, small], device, dtype, arrivals, 32)


@pytest.mark.interpretable
def test_blocks_whose_tokens_see_one_another(device, dtype):
    """The second is longer than a tile and than the window, and a hit ends within it."""
    layers = [make_layer(device, 2, 1, 32, dtype, window=window) for window in (None, 20)]
    arrivals = [[text(82, 0)], [[*text(52, 0), *text(30, 1)]]]
    compare(layers, device, dtype, arrivals, 72, blocks=((2, 5), (9, 80)))


@pytest.mark.parametrize("window", [None, 1024])
def test_long_blocks_in_split_and_cascaded_steps(device, dtype, window):
    layer, shared = make_layer(device, 16, 8, 256, dtype, window=window), text(1500, 0)
    arrivals = [[shared + text(1300, n)] for n in range(2)]
    arrivals.append([shared + text(1300, n) for n in range(2, 6)])
    compare(layer, device, dtype, arrivals, 4096, blocks=((700, 956), (1600, 2720)))


def test_gemmas_pattern_in_mixed_split_and_cascaded_steps(device, dtype):
    sliding, full = (
        make_layer(device, 8, 4, 128, dtype, window=1024),
        make_layer(device, 8, 2, 128, dtype),
    )
    assert compare([sliding, sliding, full] * 2, device, dtype, mixed_arrivals(), 2048) >= 2


@pytest.mark.interpretable
def test_small_steps_of_latent_attention(device, dtype):
    shared = text(260, 0)
    arrivals = [[[*shared, 1]], [[*shared, 2, 3], [*shared, 4]], [[5]]]
    layer = make_layer(device, 3, 1, 48, dtype, latent=32)
    assert compare(layer, device, dtype, arrivals, 300) == 1


@pytest.mark.parametrize("shape", ["latent", "latent, many heads"])
def test_latent_attention_through_flashinfer(device, dtype, shape):
    pytest.importorskip("flashinfer")
    from trunkline.workers.attention.flashinfer_latent import FlashInferLatent, suits

    def build(layers, caches, limits, dtype):
        assert suits(layers[0], limits) and not suits(replace(layers[0], heads=43), limits)
        return FlashInferLatent(layers, caches, limits)

    layer = make_layer(device, dtype=dtype, **SHAPES[shape])
    compare(layer, device, dtype, mixed_arrivals(), 2048, build)


@pytest.mark.parametrize(("latent", "rotated"), [(384, 64), (512, 256)])
def test_latent_sizes_that_no_kernel_takes_are_refused(device, dtype, latent, rotated):
    layer = make_layer(device, 4, 1, latent + rotated, dtype, latent=latent)
    with pytest.raises(StartupError, match="kv_lora_rank must be a power of two"):
        compare(layer, device, dtype, [], 16)


def with_scales(layer, device):
    """Far from 1 and from each other. The first head's values saturate in E4M3."""
    scales = torch.logspace(-2.3, 0.5, 2 * layer.cache.kv_heads, device=device)
    return replace(layer, kv_scales=scales.view(2, -1).flip(0))


@pytest.mark.parametrize(
    ("shape", "cache_dtype"),
    [
        ("qwen3", torch.float8_e4m3fn),
        ("qwen3.5", torch.float8_e4m3fn),
        ("gemma 2", torch.float8_e4m3fn),
        ("gemma 4", torch.float8_e4m3fn),
        ("sinks in a window", torch.float8_e4m3fn),
        ("window, odd size, no rope", torch.float8_e4m3fn),
        ("odd group", torch.float8_e5m2),
    ],
    ids=str,
)
def test_an_fp8_cache_in_mixed_split_and_cascaded_steps(device, dtype, shape, cache_dtype):
    layer = with_scales(make_layer(device, dtype=dtype, **SHAPES[shape]), device)
    levels = compare(layer, device, dtype, mixed_arrivals(), 2048, cache_dtype=cache_dtype)
    assert levels >= 2 * ("window" not in shape)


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


@pytest.mark.parametrize(
    ("shape", "cached"),
    [("qwen3", None), ("qwen3.5", None), ("qwen3", torch.float8_e4m3fn)],
    ids=str,
)
def test_long_prompts_through_flashinfer(device, dtype, shape, cached):
    pytest.importorskip("flashinfer")
    from trunkline.workers.attention.flashinfer import Bounds, FlashInferPrefill, suits
    from trunkline.workers.attention.paged import PagedAttention

    scales = torch.linspace(0.02, 0.5, 2 * SHAPES[shape]["kv_heads"], device=device).view(2, -1)
    layer = make_layer(device, dtype=dtype, kv_scales=scales, **SHAPES[shape])
    if not suits([layer], device):
        pytest.skip("FlashInfer's prefill is used on Hopper")
    arrivals = [
        [text(40, 0), text(3, 1)],
        [text(3001, 2), text(9, 3)],
        [text(3001, 2) + text(700, 4)],
        [text(300, 5), text(20, 6), text(260, 7), text(2000, 2) + text(333, 8), text(9, 9)],
    ]

    def build(layers, caches, limits, dtype):
        own = layers[0]
        cache, bounds = caches[own.index], Bounds(0, 0, 512)
        prefill = None if own.cache.window else FlashInferPrefill(own, cache, dtype, bounds)
        return PagedAttention(layers, caches, limits, dtype, prefill)

    compare(layer, device, dtype, [*arrivals], 1024, build, cached)
    wider = make_layer(device, 16, 16, 128, dtype, window=128)  # which leaves gaps between pages
    compare([layer, layer, wider], device, dtype, arrivals, 1024, build, cached)
