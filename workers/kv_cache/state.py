"""Where a layer's recurrent state lies in a row's state pages.

Those pages are read as one array of bytes: the first page's slot in each plane, then the second's.

A step seldom writes the matrix. It has the tokens before the current page folded in, and those of
that page wait in a log, each at its place in the page. A token that begins a page folds the log
first. All thus follows from the position, and a rejected draft is simply overwritten.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.kv_cache.spec import StateSpec

LINE_BYTES = 1024  # on a GPU, a slot is whole lines, and no head's vector lies in two
MOST_DRAFTS = 7  # of a request in a step; each takes a place in the ring of inputs


class Field(NamedTuple):
    offset: int  # bytes
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def first(self) -> int:
        """Its offset in values of its type."""
        return self.offset // self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, raw: Tensor, first: int) -> Tensor:
        """`raw` has the state's bytes from `first` on."""
        return raw[self.offset - first : self.end - first].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class StateLayout:
    """The log's keys and decays are shared by several programs of a kernel, so odd and even pages
    have their own: one program may begin the next page while another still folds the last.
    """

    matrix: Field  # [heads, value_dim, key_dim], in slots of its own
    inputs: Field  # [ring, channels] of the convolution, each at its position modulo the ring
    decays: Field  # [2, heads, PAGE_SIZE] logarithms, summed from the page's start
    keys: Field  # [2, key_heads, PAGE_SIZE, key_dim], from the start of a slot
    updates: Field  # [heads, PAGE_SIZE, value_dim] what each token adds under its key; likewise

    @classmethod
    def of(cls, spec: StateSpec, dtype: torch.dtype, start: int, slot_bytes: int) -> "StateLayout":
        """At the first slot from byte `start` on."""
        heads, line = spec.heads, LINE_BYTES // dtype.itemsize
        fields = []
        for shape, kind, alignment in (
            ((heads, spec.value_dim, spec.key_dim), torch.float32, slot_bytes),
            ((spec.taps + MOST_DRAFTS, _round_up(spec.channels, line)), dtype, slot_bytes),
            ((2, heads, PAGE_SIZE), torch.float32, LINE_BYTES),
            ((2, spec.key_heads, PAGE_SIZE, spec.key_dim), dtype, slot_bytes),
            ((heads, PAGE_SIZE, spec.value_dim), dtype, slot_bytes),
        ):
            fields.append(Field(_round_up(start, alignment), shape, kind))
            start = fields[-1].end
        return cls(*fields)

    @property
    def end(self) -> int:
        return self.updates.end


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
