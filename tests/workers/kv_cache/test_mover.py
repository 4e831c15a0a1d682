"""Pages leave a rank's cache as bytes, and come back the same."""

import numpy as np
import torch

from tests.harness.cache import cache_for
from trunkline.workers.kv_cache import mover as moving
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.scheduler.limits import Limits


def random_cache(pages):
    specs = [CacheSpec(1, 2)] * 3 + [CacheSpec(1, 4)]
    cache, _ = cache_for(specs, torch.int32, Limits(1, pages, 16, 16, 0, 0))
    for run in cache.runs:
        run.random_()
    return cache


def page_bytes(cache, page):
    layers = cache.of_network(0)
    return torch.cat([layer.pages[page].flatten().view(torch.uint8) for layer in layers])


def test_pages_travel_through_any_slots_to_another_cache(monkeypatch):
    monkeypatch.setattr(moving, "STAGING_BYTES", 4000)  # three pages at a time
    source, target = random_cache(20), random_cache(30)
    before = [page_bytes(target, page) for page in range(30)]
    sender, receiver = PageMover(source), PageMover(target)
    pages = np.array([7, 3, 19, 4, 11, 1, 2], np.int32)
    slots = np.array([9, 8, 7, 0, 2, 3, 4], np.int32)
    buffer = sender.host_buffer(10)
    assert sender.gather(pages, buffer, slots).done
    receiver.scatter(pages + 5, buffer, slots)
    for page, slot in zip(pages, slots, strict=True):
        assert torch.equal(buffer[slot], page_bytes(source, page))
    for page in range(30):
        wanted = page_bytes(source, page - 5) if page - 5 in pages else before[page]
        assert torch.equal(page_bytes(target, page), wanted)
