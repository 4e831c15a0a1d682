"""Which of the vision tower's outputs the ranks keep. Rank 0 decides for all."""

from collections import Counter, OrderedDict
from collections.abc import Container
from typing import TypeAlias

from trunkline.workers.features.images.placement import Placed
from trunkline.workers.scheduler.request import Request

TileKey: TypeAlias = tuple[bytes, int]  # its image's key, and its number


class EncoderCache:
    """The least recently used go first.

    A request has either an image's pixels or its outputs pinned. So it never waits for room here:
    what is evicted too early is only computed again. Pins take at most half.
    """

    def __init__(self, capacity: int) -> None:
        self.total = 0  # outputs, as is `capacity`
        self._capacity = capacity
        self._tiles: OrderedDict[TileKey, int] = OrderedDict()
        self._pins: dict[Request, dict[bytes, int]] = {}
        self._pinners: Counter[bytes] = Counter()
        self._pinned = 0

    @property
    def unpinned(self) -> int:
        """The outputs that there is room for beside the pinned ones."""
        return self._capacity - self._pinned

    def use(self, key: TileKey, outputs: int) -> bool:
        """Whether it was here. Now it is."""
        if cached := key in self._tiles:
            self._tiles.move_to_end(key)
        else:
            self._tiles[key] = outputs
            self.total += outputs
        return cached

    def pin(self, request: Request, placed: Placed) -> bool:
        """Whether all its outputs are here, and will stay for `request`."""
        key, outputs = placed.key, len(placed.positions)
        if key in self._pins.get(request, ()):
            return True
        if key not in self._pinners:
            cached = all((key, tile) in self._tiles for tile in range(placed.tiles))
            if not cached or 2 * (self._pinned + outputs) > self._capacity:
                return False
            self._pinned += outputs
        self._pins.setdefault(request, {})[key] = outputs
        self._pinners[key] += 1
        return True

    def release(self, request: Request, but: Container[bytes] = ()) -> None:
        for key, outputs in self._pins.pop(request, {}).items():
            if key in but:
                self._pins.setdefault(request, {})[key] = outputs
            elif self._pinners[key] > 1:
                self._pinners[key] -= 1
            else:
                del self._pinners[key]
                self._pinned -= outputs

    def evict(self, *, everything: bool = False) -> list[TileKey]:
        """Down to its capacity, or else to what is pinned."""
        most, evicted = 0 if everything else self._capacity, []
        for key, outputs in self._tiles.items():
            if self.total <= most:
                break
            if key[0] not in self._pinners:
                evicted.append(key)
                self.total -= outputs
        for key in evicted:
            del self._tiles[key]
        return evicted
