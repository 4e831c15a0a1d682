"""Writes a step's order for the ranks' encoders, from the spans that have image tokens."""

import numpy as np

from trunkline.workers.features.images.cache import EncoderCache
from trunkline.workers.features.images.encoder import Order, Part, Tile
from trunkline.workers.features.images.pixels import PixelStore
from trunkline.workers.features.images.placement import Placed
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.scheduler.plan import Ints, Plan


class OrderBuilder:
    """The tower gets only the tiles that the step reaches, so the step's budget bounds it too."""

    def __init__(
        self,
        plan: Plan,
        text_positions: Ints,
        tower: Tower,
        cache: EncoderCache,
        pixels: PixelStore,
    ) -> None:
        self._plan = plan
        self._mrope = tower.mrope
        self._cache, self._pixels = cache, pixels
        self._taken = 0  # outputs
        self.encoded = self.found = 0  # images that begin in this step
        self.order = Order(
            tiles=[],
            parts=[],
            evicted=[],
            index=np.full_like(plan.tokens, -1),
            positions=np.tile(text_positions, (3, 1)) if tower.mrope else None,
            last_seen=None if tower.two_way == "none" else plan.positions.copy(),
        )

    def add(self, span: int, placed: Placed) -> None:
        """Call in the order of the span's images."""
        plan, order, image = self._plan, self.order, placed.image
        start, count = plan.starts.item(span), plan.counts.item(span)
        offset = int(plan.counts[:span].sum()) - start  # from a position to the token's index
        first, end = placed.positions.searchsorted([start, start + count]).tolist()
        if first == end:  # it has only tokens that mark rows and tiles
            return
        tokens = placed.positions[first:end] + offset
        order.index[tokens] = np.arange(self._taken, self._taken + end - first)
        self._taken += end - first
        self._take(placed, first, end)
        if order.last_seen is not None:
            order.last_seen[tokens] = image.end - 1
        if order.positions is not None and self._mrope:
            before, after = placed.shifts
            within = self._mrope.positions(image.shape)[:, first:end]
            order.positions[:, tokens] = image.start + before + within
            rest = slice(tokens[-1] + 1, offset + start + count)
            order.positions[:, rest] = plan.positions[rest] + after

    def _take(self, placed: Placed, first: int, end: int) -> None:
        size, (tiles, height, width) = placed.tile_outputs, placed.image.shape
        for tile in range(first // size, -(-end // size)):
            key, skipped = (placed.key, tile), max(first - tile * size, 0)
            self.order.parts.append(Part(key, skipped, min(end - tile * size, size) - skipped))
            cached = self._cache.use(key, size)
            if not cached:
                nbytes = placed.nbytes // tiles
                rgb = memoryview(self._pixels.rgb(placed))[tile * nbytes :][:nbytes]
                self.order.tiles.append(Tile(key, (1, height, width), bytearray(rgb)))
            if not tile:
                self.encoded += not cached
                self.found += cached and not first
