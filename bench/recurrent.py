"""Times a recurrent layer's kernels on a GPU, inside a graph: `python -m bench.recurrent`."""

import math

import numpy as np
import torch

from bench.kernels import DTYPE, microseconds
from trunkline.workers.attention.recurrent.cuda import CudaRecurrence
from trunkline.workers.attention.recurrent.layer import RecurrentLayer, Scan
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.kv_cache.kernels import CudaPageOperators
from trunkline.workers.kv_cache.layout import CachedLayer, StatefulLayer, plan_layout
from trunkline.workers.kv_cache.spec import CacheSpec, StateSpec
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import PageChanges, Plan

LAYERS = 24
SHAPES = {  # and whether it is the delta rule
    "Qwen3.5-9B": (StateSpec(8192, 4, 32, 16, 128, 128), True),
    "Nemotron-3-Nano": (StateSpec(6144, 4, 64, 8, 128, 64), False),
}
BATCHES = {  # each span's tokens
    "1 decode": [1],
    "64 decodes": [1] * 64,
    "256 decodes": [1] * 256,
    "a prompt of 2,048": [2048],
    "7 prompts of 292": [292] * 7,
}


def time_layer(spec: StateSpec, delta: bool, spans: list[int], device: torch.device) -> float:
    """Microseconds. The spans begin at every place of a page, so one in 16 writes its matrix."""
    attention = [CachedLayer(CacheSpec(4, 256), DTYPE)] * 8
    layout = plan_layout(attention, 0, [StatefulLayer(spec, DTYPE)] * LAYERS)
    pages = len(spans) * layout.state_pages
    limits = Limits(len(spans), pages, 0, sum(spans), 0, 0, state_pages=layout.state_pages)
    cache = KVCache(layout, limits, device, CudaPageOperators())
    scattered = np.random.default_rng(0).permutation(pages)
    edits = np.array((pages + np.arange(pages), scattered), np.int32)
    cache.apply(PageChanges(edits, edits[:, :0]))

    ones = torch.ones(spec.heads, device=device)
    filters = torch.randn(spec.taps, spec.channels, dtype=DTYPE, device=device)
    scan = Scan(delta, -ones, ones, (0.0, math.inf), None if delta else ones)
    layers = [RecurrentLayer(index, spec, filters, None, scan) for index in range(LAYERS)]
    recurrence = CudaRecurrence(layers, cache.states_of(0), limits)
    rows = np.arange(len(spans), dtype=np.int32)
    recurrence.prepare(Plan(rows, 1000 + rows, np.array(spans, np.int32), rows, rows, rows, rows))
    x = torch.randn(sum(spans), spec.channels + 2 * spec.heads, dtype=DTYPE, device=device)
    return microseconds(lambda: [recurrence(layer, x) for layer in layers], LAYERS, repeats=3)


def main() -> None:
    print("convolution and scan, µs per layer")
    for name, (spec, delta) in SHAPES.items():
        for batch, spans in BATCHES.items():
            print(f"{name}, {batch}: {time_layer(spec, delta, spans, torch.device('cuda:0')):.1f}")


if __name__ == "__main__":
    main()
