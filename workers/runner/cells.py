"""The parts of a drafting worker's cells. `workers.scheduler.plan` says what they are for."""

from torch import Tensor


class Cells:
    def __init__(self, last_tokens: Tensor, rows: int) -> None:
        strides = last_tokens.view(-1, rows)
        self.tokens = strides[:-1]  # [depths, rows] each row's newest, and then its drafts
        self.drafts = strides[1:-1]
        self.accepted = strides[-1]  # [rows] of the last step that had drafts
