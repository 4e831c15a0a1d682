"""Which page each slot of host memory holds."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from trunkline.workers.scheduler.plan import Ints

NO_SLOT = -1
_LEAST_WINDOW = 256  # slots that the hand looks at in one go


class Slots:
    """A clock: the hand reuses slots in turn, and spares once those that were touched meanwhile.

    That is close to least recently used, and pages that come together get neighbouring slots, so
    that they travel in one copy.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._by_name: dict[bytes, int] = {}
        self._name = [b""] * capacity
        self._touched = np.zeros(capacity, np.bool_)
        self._held = np.zeros(capacity, np.bool_)
        self._hand = 0
        self.available = capacity  # not held

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: bytes) -> bool:
        return name in self._by_name

    def find(self, names: Iterable[bytes]) -> Ints:
        """Each page's slot, or `NO_SLOT`."""
        return np.fromiter(map(self._by_name.get, names, repeat(NO_SLOT)), np.int32)

    def touch(self, slots: Ints) -> None:
        self._touched[slots] = True

    def hold(self, slots: Ints) -> None:
        """Keep `take` from these, which nobody holds yet."""
        self._held[slots] = True
        self.available -= len(slots)

    def release(self, slots: Ints) -> None:
        self._held[slots] = False
        self.available += len(slots)

    def take(self, count: int) -> Ints:
        """Empty and hold `count <= available` slots."""
        taken = np.empty(0, np.int32)
        while wanted := count - len(taken):
            end = min(self._hand + max(2 * wanted, _LEAST_WINDOW), self.capacity)
            window = slice(self._hand, end)
            spared = self._touched[window] | self._held[window]
            found = np.flatnonzero(~spared)[:wanted].astype(np.int32) + self._hand
            if len(found) == wanted:
                end = found.item(-1) + 1
            self._touched[self._hand : end] = False
            self._hand = end % self.capacity
            self.hold(found)
            taken = np.concatenate((taken, found))
        for slot in taken.tolist():
            if self._by_name.get(self._name[slot]) == slot:
                del self._by_name[self._name[slot]]
        return taken

    def name(self, slots: Ints, names: Sequence[bytes]) -> None:
        """Say what these hold, or will by the time that any later copy runs."""
        for slot, name in zip(slots.tolist(), names, strict=True):
            self._name[slot] = name
            self._by_name[name] = slot

    def clear(self) -> None:
        self._by_name.clear()
        self._touched[:] = False
