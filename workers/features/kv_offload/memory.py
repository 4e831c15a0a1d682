"""Each rank's host memory, and its copies to and from the device, which rank 0 orders."""

from collections import deque
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from trunkline.workers.device.streams import Event
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.scheduler.plan import Ints


class _Move(Struct, array_like=True):
    pages: Ints
    slots: Ints


class _Launched(NamedTuple):
    number: int
    pages: int
    copy: Event


class HostMemory:
    """Copies run in the order of their numbers, which are the same on all ranks.

    No rank asks another how far it has come: `precede` makes each one's steps wait for its own.
    """

    def __init__(self, mover: PageMover, slots: int, rpc: RankRPC) -> None:
        self._mover = mover
        self._buffer = mover.host_buffer(slots)
        self._launched: deque[_Launched] = deque()  # and not known to be done
        self._copies = 0
        self.page_bytes = mover.page_bytes
        self.rows = self._buffer.numpy()  # uint8 [slots, page_bytes], for other threads
        self.generations = np.zeros(slots, np.int64)  # changes before a slot's contents do

        self._save = rpc.on_every_rank(_Move, self._on_save)
        self._load = rpc.on_every_rank(_Move, self._on_load)
        self._precede = rpc.on_every_rank(int, self._on_precede)

    def save(self, pages: Ints, slots: Ints) -> int:
        """Launch a copy from the device, and return its number."""
        return self._save(_Move(pages, slots))

    def load(self, pages: Ints, slots: Ints) -> int:
        return self._load(_Move(pages, slots))

    def precede(self, number: int) -> None:
        """Have the steps that are launched from now on wait for this copy."""
        self._precede(number)

    def pending_bytes(self, number: int) -> int:
        """What this rank has still to copy until that number is done."""
        self._forget_done()
        return self.page_bytes * sum(each.pages for each in self._launched if each.number <= number)

    def launched(self) -> Event:
        """All of this rank's copies so far."""
        return self._launched[-1].copy if self._launched else Event()

    def _on_save(self, move: _Move) -> int:
        self.generations[move.slots] += 1
        return self._note(move, self._mover.gather(move.pages, self._buffer, move.slots))

    def _on_load(self, move: _Move) -> int:
        return self._note(move, self._mover.scatter(move.pages, self._buffer, move.slots))

    def _on_precede(self, number: int) -> None:
        if self._launched and (place := number - self._launched[0].number) >= 0:
            self._launched[place].copy.precede_steps()

    def _note(self, move: _Move, copy: Event) -> int:
        self._forget_done()
        self._copies += 1
        self._launched.append(_Launched(self._copies, len(move.pages), copy))
        return self._copies

    def _forget_done(self) -> None:
        while self._launched and self._launched[0].copy.done:
            self._launched.popleft()
