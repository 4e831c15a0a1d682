"""Layers become groups whose pages are of one size."""

import random
from itertools import pairwise

import pytest
import torch

from trunkline.workers.kv_cache.layout import CachedLayer, plan_layout
from trunkline.workers.kv_cache.spec import CacheSpec


def layers(count, *spec, network=0, dtype=torch.bfloat16):
    return [CachedLayer(CacheSpec(*spec), dtype, network)] * count


@pytest.mark.parametrize(
    ("given", "full", "sliding"),
    [
        (layers(32, 8, 128), 1, 0),
        (layers(32, 8, 128, 4096), 0, 1),
        ((layers(1, 8, 64, 128) + layers(1, 8, 64)) * 12, 1, 1),  # gpt-oss
        ((layers(5, 16, 256, 1024) + layers(1, 4, 512)) * 10, 1, 10),  # Gemma 4
        (layers(21, 4, 128) + layers(7, 4, 128, 4096), 3, 1),
        (layers(48, 4, 128) + layers(28, 8, 128, network=1), 1, 0),
    ],
)
def test_published_patterns_waste_nothing(given, full, sliding):
    layout = plan_layout(given, 131_072)
    assert [window is None for window in layout.windows] == [True] * full + [False] * sliding
    assert layout.page_bytes * (full + sliding) == sum(layer.page_bytes for layer in given)


def test_one_group_keeps_its_layers_in_order():
    """As stored pages have them."""
    layout = plan_layout(given := layers(2, 1, 8) + layers(3, 4, 8, network=1), 4096)
    offsets = [*map(layout.page_offset, layout.places), layout.page_bytes]
    assert [end - start for start, end in pairwise(offsets)] == [e.page_bytes for e in given]


@pytest.mark.parametrize("seed", range(40))
def test_no_two_layers_of_a_group_overlap_and_each_keeps_its_window(seed):
    rng, given = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        spec = rng.choice([1, 3, 8]), rng.choice([8, 64]), rng.choice([None, 20, 1000])
        given += layers(rng.randint(1, 30), *spec, dtype=rng.choice([torch.float16, torch.float32]))
    rng.shuffle(given)
    layout = plan_layout(given, 8192)
    spans, types = [], {}
    for layer, place in zip(given, layout.places, strict=True):
        assert place.offset + layer.page_bytes <= layout.widths[place.plane]
        assert (layout.windows[place.group] or 8192) >= (layer.spec.window or 8192)
        assert types.setdefault(place.plane, layer.dtype) == layer.dtype
        start = place.group * layout.page_bytes + layout.page_offset(place)
        spans.append((start, start + layer.page_bytes))
    assert all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))
    assert [*layout.windows] == sorted(layout.windows, key=lambda each: -(each or 8192))
