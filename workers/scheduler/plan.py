"""The plan of one step: plain arrays, which is all that a rank needs to run the model."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int32]

LAST_SAMPLED = -1  # stands for a token that the device has drawn and the host has not yet read


@dataclass(frozen=True, slots=True)
class Plan:
    """A span is a run of one request's tokens. Spans lie end to end in the token arrays."""

    rows: Ints  # [spans]
    starts: Ints  # [spans] the position of the span's first token
    counts: Ints  # [spans]

    tokens: Ints  # [tokens] ids, or LAST_SAMPLED
    positions: Ints  # [tokens]
    slots: Ints  # [tokens] where the token's K and V go: page * PAGE_SIZE + offset

    sample_rows: Ints  # [samples] rows whose span reaches their last known token
    sample_tokens: Ints  # [samples] that token's index in the token arrays

    # Applied before the model runs.
    page_edits: Ints  # [3, edits] row, index in the row's page table, page
    page_copies: Ints  # [2, copies] source page, destination page
