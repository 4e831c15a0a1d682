"""This rank's slots: room for a few adapters beside each of the model's projections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.protocol.adapters import Preloaded
from trunkline.shared.adapters import AdapterError
from trunkline.workers.device.memory import pinned
from trunkline.workers.device.transfer import upload
from trunkline.workers.features.lora.backend import LoRABackend
from trunkline.workers.features.lora.reader import Factors
from trunkline.workers.features.lora.stack import RANKS, Stack
from trunkline.workers.layers.parts import Projection
from trunkline.workers.layers.products import Reorder
from trunkline.workers.weights.checkpoint import Part


@dataclass(slots=True)
class Adapted:
    """A projection, and the adapters on top of it."""

    base: Projection
    parts: Sequence[Part]
    reorder: Reorder | None
    backend: LoRABackend
    stack: Stack = field(init=False)

    @property
    def runs(self) -> list[list[Part]]:
        """The parts of each of the stack's. Neighbours from one layer share their A."""
        if len(self.parts) == 2:  # a gate and up, which the kernels need apart
            return [[part] for part in self.parts]
        return [[*run] for _, run in groupby(self.parts, lambda part: part.name)]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.backend.switch.on:
            return self.base(x)
        return self.backend.run(self.base, self.stack, x, gated=False)

    def gated(self, x: Tensor) -> Tensor:
        if not self.backend.switch.on:
            return self.base.gated(x)
        return self.backend.run(self.base, self.stack, x, gated=True)


class Staged(NamedTuple):
    """One adapter's share of one projection, on the host, as a slot of its `Stack` begins."""

    a: Tensor
    b: Tensor


class LoRAPool:
    """Under tensor parallelism a rank keeps B's rows or A's columns, as it does the weight's.

    So an adapter needs no collective of its own.
    """

    def __init__(
        self, slots: int, preloaded: Preloaded, backend: LoRABackend, device: torch.device
    ) -> None:
        self.slots = slots
        self.backend = backend
        self.preloaded = preloaded
        self._max_rank = preloaded.max_rank
        self._device = device
        self._projections: list[Adapted] = []
        self._shapes: dict[str, tuple[int, ...]] = {}  # of every stage's projections
        self._chunks = torch.empty(0)  # [projections, slots + 1 or more]

    @property
    def nbytes(self) -> int:
        return sum(each.stack.a.nbytes + each.stack.b.nbytes for each in self._projections)

    def adapt(self, base: Projection, parts: Sequence[Part], reorder: Reorder | None) -> Projection:
        self._shapes |= {part.name: part.shape for part in parts}
        if not any(part.rows for part in parts):
            return base
        self._projections.append(Adapted(base, parts, reorder, self.backend))
        return self._projections[-1]

    def reserve(self, dtype: torch.dtype) -> None:
        """Call once the model is loaded, and before the cache takes the memory that is left."""
        size = self.slots, _whole_chunks(self._max_rank)
        width = (self.slots + 4) // 4 * 4  # Triton compiles again for each alignment of a pointer
        self._chunks = torch.zeros(
            (len(self._projections), width), dtype=torch.int32, device=self._device
        )
        for each, chunks in zip(self._projections, self._chunks, strict=True):
            widths = tuple(sum(len(part.rows) for part in run) for run in each.runs)
            inputs = len(each.parts[0].inputs)
            a = torch.empty((*size, len(widths), inputs), dtype=dtype, device=self._device)
            each.stack = Stack(a, a.new_empty((*size, sum(widths))), chunks, widths)

    def stage(self, factors: Mapping[str, Factors]) -> dict[int, Staged]:
        """This rank's share of an adapter, by projection. Any thread may call it."""
        shapes = self._shapes
        for name, (a, b, _) in factors.items():
            if name not in shapes:
                raise AdapterError(
                    f"it adapts {name:.200}, and only this model's attention, recurrent and dense "
                    "MLP projections can be: no embedding, head, router, expert, tower or kv_b_proj"
                )
            if (shape := (len(b), a.shape[1])) != shapes[name]:
                raise AdapterError(
                    f"it is for another model, whose {name} is {shape}, not {shapes[name]}"
                )
            if len(a) > self._max_rank:
                raise AdapterError(f"its rank is {len(a)}, and --max-lora-rank is {self._max_rank}")
        return {
            index: self._stage(each, factors)
            for index, each in enumerate(self._projections)
            if any(part.name in factors for part in each.parts)
        }

    def place(self, slot: int, staged: Mapping[int, Staged]) -> None:
        """The copies queue behind the step in flight, so they cannot disturb it."""
        chunks = np.zeros(len(self._projections), np.int32)
        for index, (a, b) in staged.items():
            stack = self._projections[index].stack
            stack.a[slot, : len(a)].copy_(a, non_blocking=True)
            stack.b[slot, : len(b)].copy_(b, non_blocking=True)
            chunks[index] = len(a) // RANKS
        self._chunks[:, slot] = upload(chunks, self._device)

    def _stage(self, projection: Adapted, factors: Mapping[str, Factors]) -> Staged:
        stack, parts = projection.stack, projection.parts
        ranks = _whole_chunks(max(len(factors[p.name].a) for p in parts if p.name in factors))
        a = torch.zeros((ranks, *stack.a.shape[2:]), dtype=stack.a.dtype)
        b = a.new_zeros((sum(stack.widths), ranks))
        places = zip(projection.runs, b.split(list(stack.widths)), strict=True)
        for index, (run, rows) in enumerate(places):
            if whole := factors.get(run[0].name):
                rank, columns = len(whole.a), run[0].inputs
                a[:rank, index] = whole.a[:, columns.start : columns.stop]
                own = torch.cat([whole.b[part.rows.start : part.rows.stop] for part in run])
                rows[:, :rank] = own.float() * whole.scale
        if projection.reorder is not None:
            projection.reorder(b)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise AdapterError(f"its {parts[0].name} has values that are not finite in {a.dtype}")
        return Staged(pinned(a, self._device), pinned(b.T.contiguous(), self._device))


def _whole_chunks(rank: int) -> int:
    return -(-rank // RANKS) * RANKS
