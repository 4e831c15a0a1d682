"""Turns a step's hidden states into vectors, on the device and without waiting for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.sentence_files import Mode
from trunkline.workers.device.transfer import upload
from trunkline.workers.layers.heads import Stage
from trunkline.workers.scheduler.plan import Ints


class Spans(NamedTuple):
    """Runs of texts' tokens, which lie end to end in a step. All are [spans]."""

    starts: Ints  # the position of the first token in its text
    counts: Ints
    lengths: Ints  # of the whole text
    skipped: Ints  # tokens at its start that do not count
    rows: Ints  # where what a text has so far waits for its next span


class Pooler:
    def __init__(self, modes: Sequence[Mode], head: Sequence[Stage], rows: int = 0) -> None:
        """With no `rows`, every span must be a whole text."""
        self.per_token = not modes
        self.reads_prefix = tuple(modes) != ("lasttoken",)  # so no cache can stand in for it
        self._modes = modes
        self._head = head
        self._rows = rows
        self._partial: dict[Mode, Tensor] = {}  # float32 [rows, hidden]

    def __call__(self, hidden: Tensor, spans: Spans) -> Tensor:
        """float32: a row for each span that ends its text, or else for each token."""
        hidden = hidden[: int(spans.counts.sum())]
        if self.per_token:
            x = hidden.float()
        else:
            pooled = [self._pool(mode, hidden, spans) for mode in self._modes]
            x = pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)
        for stage in self._head:
            x = stage(x)
        return x

    def _pool(self, mode: Mode, hidden: Tensor, spans: Spans) -> Tensor:
        # The positions from `low` to `high` count.
        high, ends = spans.lengths, spans.starts + spans.counts
        low = high - 1 if mode == "lasttoken" else np.minimum(spans.skipped, high - 1)
        pooled = _reduce(mode, hidden, spans, low, low + 1 if mode == "cls" else high)
        begun, unfinished = spans.starts > low, ends < spans.lengths
        if not (begun.any() or unfinished.any()):
            return pooled

        def indices(of: np.ndarray) -> Tensor:
            return upload(of.astype(np.int64), hidden.device)

        if mode not in self._partial:
            self._partial[mode] = pooled.new_zeros(self._rows, pooled.shape[1])
        partial, rows = self._partial[mode], indices(spans.rows)
        joined = (torch.maximum if mode == "max" else torch.add)(partial[rows], pooled)
        pooled = torch.where(upload(begun, hidden.device)[:, None], joined, pooled)
        partial.index_copy_(0, rows, pooled)
        return pooled[indices(np.flatnonzero(~unfinished))]


def _reduce(mode: Mode, hidden: Tensor, spans: Spans, low: Ints, high: Ints) -> Tensor:
    """[spans, hidden]: each span's share of its text's vector, and zeros if it has none."""
    starts, ends, device = spans.starts, spans.starts + spans.counts, hidden.device
    first = np.minimum(np.maximum(low, starts), ends)
    sizes = np.maximum(np.minimum(high, ends) - first, 0)
    if not (total := int(sizes.sum())):
        return hidden.new_zeros(len(sizes), hidden.shape[1], dtype=torch.float32)
    bags = sizes.cumsum() - sizes
    positions = np.arange(total) + (first - bags).repeat(sizes)
    places = positions + (spans.counts.cumsum() - ends).repeat(sizes)
    indices, offsets = upload(np.concatenate([places, bags]), device).split([total, len(bags)])
    if mode in ("cls", "lasttoken", "max"):
        kind = "max" if mode == "max" else "sum"
        return functional.embedding_bag(indices, hidden, offsets, mode=kind).float()
    count = (high - low).astype(np.float64)
    if mode == "weightedmean":  # by position, from 1
        weights = (positions + 1) / (count * (low + high + 1) / 2).repeat(sizes)
    else:
        weights = (count ** (-1 if mode == "mean" else -0.5)).repeat(sizes)
    shares = upload(weights.astype(np.float32), device)
    return functional.embedding_bag(
        indices, hidden.float(), offsets, mode="sum", per_sample_weights=shares
    )
