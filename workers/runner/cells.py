"""The parts of a drafting worker's cells. `workers.scheduler.plan` says what they are for."""

import numpy as np
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.scheduler.plan import Ints


class Cells:
    def __init__(self, last_tokens: Tensor, rows: int) -> None:
        strides = last_tokens.view(-1, rows)
        self.tokens = strides[:-1]  # [depths, rows] each row's newest, and then its drafts
        self.drafts = strides[1:-1]
        self.accepted = strides[-1]  # [rows] of the last step that had drafts

    def moves(self, rows: Ints, slack: Ints) -> Tensor:
        """How far each of these rows truly lies past its planned position."""
        index, most = upload(np.array((rows, slack)), self.accepted.device)
        return self.accepted.index_select(0, index).minimum(most)
