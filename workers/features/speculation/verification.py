"""Accepts a step's drafts on the device, so that the next step need not wait for the host."""

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.runner.cells import Cells
from trunkline.workers.scheduler.plan import Ints

NO_DRAFT = -2  # equal to no sample, not even NO_TOKEN


class Verifier:
    def __init__(self, last_tokens: Tensor, rows: int) -> None:
        cells = Cells(last_tokens, rows)
        self._sampled, self._accepted = cells.tokens, cells.accepted

    def count(self, rows: Ints, depths: Ints, drafts: Ints) -> None:
        """Once the step is sampled. The arguments are by sample."""
        expected = np.full(self._sampled.shape, NO_DRAFT, np.int32)
        expected[depths, rows] = drafts
        right = self._sampled == upload(expected, self._sampled.device)
        torch.sum(right.cumprod(0), 0, dtype=torch.int32, out=self._accepted)

    def advance(self) -> None:
        """Put the token after each row's last accepted draft in the cell of its newest."""
        self._sampled[:1] = self._sampled.gather(0, self._accepted[None].long())
