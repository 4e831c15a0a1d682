"""A rank's part in a step with images: it runs the tower, and hands its runner the outputs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from trunkline.workers.attention.forward_batch import ImageInputs, Lookahead
from trunkline.workers.device.transfer import upload
from trunkline.workers.features.images.cache import TileKey
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.vision.interface import Shape, Tower
from trunkline.workers.runner.images import ImageFeed, StepImages
from trunkline.workers.scheduler.plan import Ints

WARM_OUTPUTS = 1, 4, 16, 64


class Tile(Struct, array_like=True):
    key: TileKey
    shape: Shape
    rgb: bytearray


class Part(Struct, array_like=True):
    """Those of a tile's outputs that one span takes."""

    key: TileKey
    first: int
    count: int


class Order(Struct):
    tiles: list[Tile]  # to encode
    parts: list[Part]
    evicted: list[TileKey]  # once the parts are taken
    index: Ints  # [tokens] each one's place among the parts, end to end; negative for text
    positions: Ints | None  # [3, tokens] under MRoPE
    last_seen: Ints | None  # [tokens] with two-way attention


class Encoder:
    def __init__(
        self,
        tower: Tower,
        model: LanguageModel,
        feed: ImageFeed,
        batch_patches: int,
        device: torch.device,
    ) -> None:
        self._tower = tower
        self._feed = feed
        self._batch_patches = batch_patches
        self._dtype, self._device = model.dtype, device
        self._outputs: dict[TileKey, Tensor] = {}
        self._rope = model.all_layers.attention[0].rope
        axes = tower.mrope.axes if tower.mrope else ()
        self._axes = torch.tensor(axes * 2, device=device)  # for the cosines, then the sines

    def warm_up(self) -> None:
        """So that no request waits for a compiler. Products of few rows have their own kernels."""
        shape = self._tower.smallest
        image = torch.zeros(*shape, 3, dtype=torch.uint8, device=self._device)
        for count in {max(each // self._tower.outputs(shape), 1) for each in WARM_OUTPUTS}:
            self._tower.encode([image] * count)

    def run(self, order: Order) -> None:
        inputs = ImageInputs(self._gather(order), upload(order.index, self._device))
        rope = lookahead = None
        if order.positions is not None and self._rope is not None:
            by_axis = upload(order.positions, self._device).long()
            rope = self._rope.gather(0, by_axis.T.index_select(1, self._axes))
        if order.last_seen is not None:
            windowed_only = self._tower.two_way == "windowed"
            lookahead = Lookahead(upload(order.last_seen, self._device), windowed_only)
        self._feed.images = StepImages(inputs, rope, lookahead)

    def shift(self, shifts: Ints) -> None:
        self._feed.shifts = shifts if shifts.any() else None

    def forget(self, keys: list[TileKey]) -> None:
        for key in keys:
            self._outputs.pop(key, None)

    def _gather(self, order: Order) -> Tensor:
        """[image tokens, width]. Beside the cache, one batch's outputs exist at a time."""
        counts = [part.count for part in order.parts]
        out = torch.empty(sum(counts), self._tower.width, dtype=self._dtype, device=self._device)
        awaited = defaultdict(list)
        for part, target in zip(order.parts, out.split(counts), strict=True):
            if part.key in self._outputs:
                target.copy_(self._outputs[part.key].narrow(0, part.first, part.count))
            else:
                awaited[part.key].append((part, target))
        self.forget(order.evicted)
        evicted = set(order.evicted)
        for batch in self._batches(order.tiles):
            for tile, outputs in zip(batch, self._encode(batch), strict=True):
                for part, target in awaited[tile.key]:
                    target.copy_(outputs.narrow(0, part.first, part.count))
                if tile.key not in evicted:
                    self._outputs[tile.key] = outputs.clone()  # a view would keep the batch's
        return out

    def _batches(self, tiles: list[Tile]) -> Iterator[list[Tile]]:
        first = patches = 0
        for at, tile in enumerate(tiles):
            own = self._tower.patches(tile.shape)
            if patches and patches + own > self._batch_patches:
                yield tiles[first:at]
                first, patches = at, 0
            patches += own
        if patches:
            yield tiles[first:]

    def _encode(self, tiles: list[Tile]) -> tuple[Tensor, ...]:
        pixels = (np.frombuffer(tile.rgb, np.uint8).reshape(*tile.shape, 3) for tile in tiles)
        outputs = self._tower.encode([upload(each, self._device) for each in pixels])
        return outputs.split_with_sizes([self._tower.outputs(tile.shape) for tile in tiles])
