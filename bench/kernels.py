"""Times our GPU kernels beside the libraries': `python -m bench.kernels`.

Each figure is one layer's share of a replayed CUDA graph, over enough layers to defeat L2.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.interface import NetworkAttention
from trunkline.workers.attention.latent import PagedLatentAttention
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.paged import PagedAttention
from trunkline.workers.kernels import skinny
from trunkline.workers.kv_cache.cache import KVCache, LayerCache
from trunkline.workers.kv_cache.kernels import CudaPageOperators
from trunkline.workers.kv_cache.layout import CachedLayer, plan_layout
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.runner.plain import batch_of
from trunkline.workers.scheduler.groups import pages_for
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints, PageChanges, Plan

LAYERS, KV_HEADS, HEAD_DIM, DTYPE = 8, 8, 128, torch.bfloat16


@dataclass(frozen=True)
class Batch:
    spans: list[tuple[int, int]]  # tokens cached, tokens new
    shared: int = 0  # leading tokens, of one of eight prompts


def decodes(count: int, mean: int, spread: int) -> list[tuple[int, int]]:
    lengths = np.random.default_rng(0).integers(mean - spread, mean + spread + 1, count)
    return [(int(length), 1) for length in lengths]


BATCHES = {
    "decode 1 x 512": Batch(decodes(1, 512, 0)),
    "decode 64 x 1,152": Batch(decodes(64, 1152, 500)),
    "decode 256 x 384": Batch(decodes(256, 384, 200)),
    "decode 512 x 128": Batch(decodes(512, 128, 30)),
    "decode 64 x 1,152, prefill 1,024": Batch([*decodes(64, 1152, 500), (48, 1024)]),
    "decode 448 x 112, prefill 28 x 56": Batch(decodes(448, 112, 30) + [(46, 56)] * 28),
    "shared 8,000: decode 120, prefill 4 x 72": Batch(
        decodes(120, 8130, 40) + [(8040, 72)] * 4, shared=8000
    ),
    "prefill 2,048 after 14,336": Batch([(14336, 2048)]),
}


def microseconds(launch: Callable[[], object], layers: int, repeats: int = 12) -> float:
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the timed one is not waiting for its launch
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(1e3 * statistics.median(times) / layers)


def lay_out(batch: Batch) -> tuple[Plan, Ints, Limits]:
    starts, counts = np.array(batch.spans, np.int32).T
    rows = np.arange(len(starts), dtype=np.int32)
    width = pages_for(int((starts + counts).max()))
    table = np.random.default_rng(0).permutation(len(rows) * width).astype(np.int32) + 1
    table = table.reshape(-1, width)
    table[:, : batch.shared // PAGE_SIZE] = table[rows % 8, : batch.shared // PAGE_SIZE]
    table = np.unique(table, return_inverse=True)[1].reshape(table.shape).astype(np.int32) + 1
    positions = np.concatenate([np.arange(s, s + n, dtype=np.int32) for s, n in batch.spans])
    plan = Plan(rows, starts, counts, positions, positions, rows, rows, admits=True)
    limits = Limits(len(rows), int(table.max()) + 1, width * PAGE_SIZE, len(positions), 0, 0)
    return plan, table, limits


def random_caches(
    spec: CacheSpec, dtype: torch.dtype, table: Ints, limits: Limits, device: torch.device
) -> list[LayerCache]:
    layout = plan_layout([CachedLayer(spec, dtype)] * LAYERS, limits.context_length)
    cache = KVCache(layout, limits, device, CudaPageOperators())
    edits = np.array((np.arange(table.size), table.ravel()), np.int32)
    cache.apply(PageChanges(edits, edits[:, :0]))
    for layer in (layers := cache.of_network(0)):
        layer.pages.copy_(torch.randn(layer.pages.shape, device=device))
    return layers


def time_attention(batch: Batch, heads: int, device: torch.device) -> tuple[float, float]:
    """Ours, with RoPE and the cache's write: microseconds per layer, and on the host per step."""
    plan, table, limits = lay_out(batch)
    rope = torch.rand((limits.context_length, HEAD_DIM), device=device)
    spec = CacheSpec(KV_HEADS, HEAD_DIM)
    layers = [AttentionLayer(n, heads, spec, 0.088, rope) for n in range(LAYERS)]
    caches = random_caches(spec, DTYPE, table, limits, device)
    attention = NetworkAttention(
        layers, caches, partial(PagedAttention, limits=limits, dtype=DTYPE)
    )
    host = host_microseconds(lambda: attention.prepare(plan))
    step = batch_of(plan, attention, device)
    shape = len(plan.tokens), (heads + 2 * KV_HEADS) * HEAD_DIM
    qkv = torch.randn(shape, dtype=DTYPE, device=device)
    return microseconds(lambda: [step.attend(layer, qkv) for layer in layers], LAYERS), host


def time_flashinfer(
    batch: Batch, heads: int, device: torch.device, backend: str
) -> tuple[float, float]:
    """Attention alone, with decodes and prefills planned apart as FlashInfer prefers."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    plan, table, limits = lay_out(batch)
    shape = LAYERS, limits.pages, 2, KV_HEADS, PAGE_SIZE, HEAD_DIM
    caches = torch.randn(shape, dtype=DTYPE, device=device)
    workspace = torch.empty(512 << 20, dtype=torch.uint8, device=device)
    runs, host = [], 0.0
    for rows, kernel in (
        (plan.rows[plan.counts == 1], "fa2"),
        (plan.rows[plan.counts > 1], backend),
    ):
        if not len(rows):
            continue
        whole, last = np.divmod((plan.starts + plan.counts)[rows] - 1, PAGE_SIZE)
        pages = np.concatenate([table[row, : n + 1] for row, n in zip(rows, whole, strict=True)])
        offsets = (np.append(0, n.cumsum()) for n in (plan.counts[rows], whole + 1))
        arrays = [torch.from_numpy(a).int() for a in (*offsets, pages, last + 1)]
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=kernel)
        sizes = heads, KV_HEADS, HEAD_DIM, PAGE_SIZE
        host += host_microseconds(
            partial(wrapper.plan, *arrays, *sizes, causal=True, q_data_type=DTYPE)
        )
        q = torch.randn((int(arrays[0][-1]), heads, HEAD_DIM), dtype=DTYPE, device=device)
        runs.append(partial(wrapper.run, q))
    return microseconds(lambda: [run(cache) for cache in caches for run in runs], LAYERS), host


def time_latent(batch: Batch, heads: int, device: torch.device, cache: torch.dtype | None) -> float:
    """Microseconds per layer of latent attention: ours on such a cache, or else FlashInfer's."""
    from trunkline.workers.attention.flashinfer_latent import FlashInferLatent

    plan, table, limits = lay_out(batch)
    rope = torch.rand((limits.context_length, 64), device=device)
    spec = CacheSpec(1, 576, latent=512)
    layers = [AttentionLayer(n, heads, spec, 0.07, rope) for n in range(LAYERS)]
    caches = random_caches(spec, cache or DTYPE, table, limits, device)
    ours = partial(PagedLatentAttention, limits=limits, dtype=DTYPE)
    theirs = partial(FlashInferLatent, limits=limits)
    attention = NetworkAttention(layers, caches, ours if cache else theirs)
    attention.prepare(plan)
    step = batch_of(plan, attention, device)
    qkv = torch.randn((len(plan.tokens), (heads + 1) * 576), dtype=DTYPE, device=device)
    return microseconds(lambda: [step.attend(layer, qkv) for layer in layers], LAYERS, repeats=3)


def host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def time_linear(outputs: int, inputs: int, device: torch.device) -> tuple[float, float]:
    """One token's product, in microseconds: ours, and cuBLAS's."""
    layers = max(LAYERS, (400 << 20) // (2 * outputs * inputs))
    weights = torch.randn((layers, outputs, inputs), dtype=DTYPE, device=device)
    x = torch.randn((1, inputs), dtype=DTYPE, device=device)
    return (
        microseconds(lambda: [skinny.linear(x, w, None, None) for w in weights], layers),
        microseconds(lambda: [functional.linear(x, w) for w in weights], layers),
    )


def main() -> None:
    device = torch.device("cuda:0")
    print("attention, µs per layer (host µs per step): ours | FlashInfer fa2 | with fa3 prefill")
    for heads, (name, batch) in itertools.product((16, 32), BATCHES.items()):
        times = [time_attention(batch, heads, device)]
        times += [time_flashinfer(batch, heads, device, backend) for backend in ("fa2", "fa3")]
        print(f"{heads} heads, {name}:", " | ".join(f"{t:.1f} ({h:.0f})" for t, h in times))
    print("latent attention, µs per layer: ours in FP8 | ours in 16 bits | FlashInfer in 16 bits")
    for heads, (name, batch) in itertools.product((16, 128), BATCHES.items()):
        caches = torch.float8_e4m3fn, DTYPE, None
        row = (f"{time_latent(batch, heads, device, cache):.1f}" for cache in caches)
        print(f"{heads} heads, {name}:", " | ".join(row))
    print("linear, one token, µs: ours | cuBLAS")
    for outputs, inputs in ((4096, 1024), (1024, 3072), (6144, 4096), (4096, 14336)):
        times_of_both = time_linear(outputs, inputs, device)
        print(f"{outputs} x {inputs}:", " | ".join(f"{t:.1f}" for t in times_of_both))


if __name__ == "__main__":
    main()
