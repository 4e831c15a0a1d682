"""How adapters lie on a device: a projection's matrices by slot, and a step's tokens by slot."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trunkline.workers.scheduler.plan import Ints

RANKS = 16  # in a chunk; ranks are padded with zeros to whole chunks
TOKENS = 32  # in a segment
NO_TOKEN = 2**20  # past the end of any step


@dataclass(frozen=True, slots=True)
class Stack:
    """One projection's share of every slot. A part is one of the layers that it fuses."""

    a: Tensor  # [slots, ranks, parts, inputs]
    b: Tensor  # [slots, ranks, outputs] scaled already; the parts lie side by side
    chunks: Tensor  # int32 [slots + 1] that a slot fills; the last, for the base model, is 0
    widths: tuple[int, ...]  # each part's outputs; a GPU's kernels take up to four


def most_segments(tokens: int, slots: int) -> int:
    return (tokens + (TOKENS - 1) * min(slots + 1, tokens)) // TOKENS


def segment_table(token_slots: Ints, slots: int, step_tokens: int) -> Ints:
    """[segments, 1 + TOKENS]: a slot, then the indices of some of its tokens.

    The base model's tokens come last, and run on to `step_tokens`. So however far a graph pads the
    step, its first `most_segments` segments hold each of its tokens once.
    """
    padded = np.full(step_tokens, slots, np.int16)  # narrow, so that the sort is a radix sort
    padded[: len(token_slots)] = token_slots
    sizes = np.bincount(padded, minlength=slots + 1)
    counts = -(-sizes // TOKENS)
    gaps = counts * TOKENS - sizes
    segment, place = np.divmod(
        np.arange(step_tokens) + (gaps.cumsum() - gaps).repeat(sizes), TOKENS
    )

    table = np.full((most_segments(step_tokens, slots), 1 + TOKENS), NO_TOKEN, np.int32)
    table[:, 0] = slots
    table[: counts.sum(), 0] = np.arange(slots + 1).repeat(counts)
    table[segment, 1 + place] = padded.argsort(kind="stable")
    return table
