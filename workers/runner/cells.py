"""The cells that count accepted drafts. `workers.scheduler.plan` has the layout of all cells."""

import numpy as np
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.scheduler.plan import Ints


class AcceptedDrafts:
    def __init__(self, last_tokens: Tensor, rows: int) -> None:
        self.counts = last_tokens[-rows:]  # by row, of the last step that had drafts

    def of(self, rows: Ints, slack: Ints) -> Tensor:
        """How far each of these rows truly lies past its planned position."""
        index, most = upload(np.array((rows, slack)), self.counts.device)
        return self.counts.index_select(0, index).minimum(most)
