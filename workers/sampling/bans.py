"""The tokens that a request rules out, by `allowed_token_ids` and `bad_words`."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Step


class _Words(NamedTuple):
    """Those of several tokens."""

    endings: dict[tuple[int, ...], list[int]]  # their last tokens, by all before them
    longest: int  # of those keys
    answer_start: int


class Bans:
    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._always: dict[int, Tensor] = {}  # by row: bool [vocab]
        self._words: dict[int, _Words] = {}
        self._banning = np.zeros(rows, np.bool_)

    def reads_answer(self, rows: Ints) -> bool:
        """Whether the newest tokens of these rows must be on the host."""
        return bool(self._words) and not self._words.keys().isdisjoint(rows.tolist())

    def admit(self, request: Request) -> None:
        row, sampling = request.row, request.job.sampling
        if row in self._always:
            del self._always[row]
            self._words.pop(row, None)
            self._banning[row] = False
        if not sampling.bans:
            return
        self._banning[row] = True
        endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_words:
            endings[word[:-1]].append(word[-1])
        banned = np.full(self._vocab_size, bool(sampling.allowed_ids))
        banned[np.frombuffer(sampling.allowed_ids, np.int32)] = False
        banned[endings.pop((), [])] = True
        self._always[row] = upload(banned, self._device)
        if endings:
            self._words[row] = _Words(endings, max(map(len, endings)), request.job.prompt_length)

    def apply(self, logits: Tensor, step: Step, state: Rows, drafts: Ints | None) -> Tensor:
        """`logits` itself if no row bans a token, else a copy. `drafts` are by sample."""
        if not self._always:
            return logits
        rows = step.plan.sample_rows
        samples = np.flatnonzero(self._banning[rows])
        if not len(samples):
            return logits
        banned = torch.stack([self._always[row] for row in rows[samples].tolist()])
        cells = [
            place * self._vocab_size + token
            for place, sample in enumerate(samples.tolist())
            if rows.item(sample) in self._words
            for token in self._completing(sample, step, state, drafts)
        ]
        if cells:
            banned.view(-1).index_fill_(0, upload(np.array(cells), self._device), True)
        index = upload(samples, self._device)
        return logits.index_copy(0, index, logits[index].masked_fill_(banned, -math.inf))

    def _completing(self, sample: int, step: Step, state: Rows, drafts: Ints | None) -> list[int]:
        """The tokens that would complete a bad word."""
        row = step.plan.sample_rows.item(sample)
        (endings, longest, first), end = self._words[row], state.confirmed.item(row)
        tail = state.tokens[row, max(end - longest, first) : end].tolist()
        if drafts is not None and step.depths is not None:
            tail += drafts[sample - step.depths[sample] : sample].tolist()
        return [token for at in range(len(tail)) for token in endings.get(tuple(tail[at:]), ())]
