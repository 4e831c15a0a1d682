"""Holds each request until its adapter has a slot, and tells each step whose token is whose.

A slot stays as it is while any request uses it. When all are in use, each waiting adapter *closes*
the slot that was filled longest ago: that slot's new requests wait too, so it must fall free.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from trunkline.protocol.adapters import Adapter
from trunkline.protocol.wire import Refusal
from trunkline.shared.adapters import AdapterError, refusal
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.lora.host_cache import LoRAHostCache
from trunkline.workers.features.lora.pool import LoRAPool
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Step


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: bytes = b""
    users: int = 0
    last_used: int = -1


class _Spans(Struct, array_like=True):
    slots: Ints
    counts: Ints


class Adapters(Feature):
    refusal = Refusal.UNABLE  # another worker may have the files, or larger slots

    def __init__(
        self, lora_pool: LoRAPool, host_cache: LoRAHostCache, limits: Limits, rpc: RankRPC
    ) -> None:
        self._pool = lora_pool
        self._host_cache = host_cache
        self._step_tokens = limits.step_tokens
        self._select_on_all = rpc.on_every_rank(_Spans, self._select)
        self._slots = [_Slot(index) for index in range(lora_pool.slots)]
        self._placed: dict[bytes, _Slot] = {}  # by digest, in the order of their filling
        self._closed: set[bytes] = set()
        self._waiting: dict[bytes, dict[Request, Adapter]] = {}  # by digest, in order of arrival
        self._using: dict[Request, _Slot] = {}
        self._clock = itertools.count()
        self._row_slots = np.full(limits.rows, lora_pool.slots, np.int32)
        self._selected: bytes | None = None

    def holds(self, request: Request) -> bool:
        if (adapter := request.job.adapter) is None:
            return False
        digest = adapter.digest
        if digest in self._placed and digest not in self._closed:
            self._use(request, self._placed[digest])
            return False
        self._waiting.setdefault(digest, {})[request] = adapter
        return True

    def poll(self) -> Sequence[Released]:
        self._closed.clear()
        if not self._waiting:
            return ()
        released: list[Released] = []
        wanted = list(itertools.islice(self._waiting, self._host_cache.capacity))
        for digest in wanted:
            adapter = next(reversed(self._waiting[digest].values()))
            try:
                slot = self._slot_for(adapter, wanted)
            except AdapterError as error:
                message = refusal(adapter.name, error)
                released += [(request, message) for request in self._waiting.pop(digest)]
                continue
            if slot is not None:
                for request in self._waiting.pop(digest):
                    self._use(request, slot)
                    released.append((request, None))
        return released

    def prepare(self, step: Step) -> None:
        base, plan = self._pool.slots, step.plan
        for request in step.admitted:
            slot = self._using.get(request)
            self._row_slots[request.row] = base if slot is None else slot.index
        slots = self._row_slots[plan.rows]
        mix = slots.tobytes() + plan.counts.tobytes() if slots.min() < base else b""
        if mix != self._selected:  # most steps only decode, and repeat the one before
            self._selected = mix
            self._select_on_all(_Spans(slots, plan.counts))

    def drop(self, request: Request) -> None:
        if slot := self._using.pop(request, None):
            slot.users -= 1
            slot.last_used = next(self._clock)
            self._host_cache.touch(slot.digest)
        elif (adapter := request.job.adapter) and (others := self._waiting.get(adapter.digest)):
            others.pop(request, None)
            if not others:
                del self._waiting[adapter.digest]

    def close(self) -> None:
        self._host_cache.close()

    def _slot_for(self, adapter: Adapter, wanted: list[bytes]) -> _Slot | None:
        """None if its requests must wait on."""
        digest = adapter.digest
        if digest in self._placed:
            return None if digest in self._closed else self._placed[digest]
        if not self._host_cache.ready(adapter, wanted):
            return None
        idle = (slot for slot in self._slots if not slot.users)
        slot = min(idle, key=lambda slot: slot.last_used, default=None)
        if slot is None:
            self._closed.update(itertools.islice(self._placed, len(self._closed) + 1))
            return None
        self._placed.pop(slot.digest, None)
        self._placed[digest], slot.digest = slot, digest
        self._host_cache.place(digest, slot.index)
        return slot

    def _use(self, request: Request, slot: _Slot) -> None:
        self._using[request] = slot
        slot.users += 1

    def _select(self, spans: _Spans) -> None:
        self._pool.backend.select(spans.slots.repeat(spans.counts), self._step_tokens)
