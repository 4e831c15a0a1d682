"""Lists a step's spans for the GPU's recurrent layers, whole and cut up.

The kernels read the lists from memory, so a graph depends only on the number of tokens. The work is
one int32 array: each list's length and offset, and then the lists. An item is a span's first token,
length, position and row, and then the place in the span where the item begins.
"""

from enum import IntEnum

import numpy as np

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints, Plan

PIECE = 8  # tokens; more than a convolution looks back
CHUNK = 64  # tokens; whole pages
HEADER_SIZE, ITEM_SIZE = 8, 5
_LENGTH, _POSITION, _PLACE = 1, 2, 4


class Header(IntEnum):
    SPANS = 0
    PIECES = 2  # of all spans
    LONG = 4  # spans that cross into another page. They begin with their first page: at 0 or before
    CHUNKS = 6  # of the long spans


def most_words(limits: Limits) -> int:
    return HEADER_SIZE + 2 * (limits.rows + limits.step_tokens) * ITEM_SIZE


def lay_out(plan: Plan) -> Ints:
    counts = plan.counts
    spans = np.array((counts.cumsum() - counts, counts, plan.starts, plan.rows, 0 * counts)).T
    long = spans[plan.starts % PAGE_SIZE + counts > PAGE_SIZE]
    long[:, _PLACE] = -(long[:, _POSITION] % PAGE_SIZE)
    lists = spans, _cut(spans, PIECE), long, _cut(long, CHUNK)
    header, offset = list[int](), HEADER_SIZE
    for items in lists:
        header += len(items), offset
        offset += items.size
    return np.concatenate((header, *lists), None, dtype=np.int32)


def _cut(spans: Ints, size: int) -> Ints:
    tokens = spans[:, _LENGTH] - spans[:, _PLACE]
    if tokens.max(initial=0) <= size:
        return spans
    parts = -(-tokens // size)
    items = spans.repeat(parts, axis=0)
    items[:, _PLACE] += size * (np.arange(len(items)) - (parts.cumsum() - parts).repeat(parts))
    return items
