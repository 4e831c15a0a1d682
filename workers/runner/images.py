"""What images add to a runner's batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch, ImageInputs, Lookahead
from trunkline.workers.scheduler.plan import Ints, Plan


@dataclass(frozen=True, slots=True)
class StepImages:
    inputs: ImageInputs | None
    rope: Tensor | None = None  # float32 [tokens, rotated] each token's own row, under MRoPE
    lookahead: Lookahead | None = None


class ImageFeed:
    """Filled on each rank before a step. A step with `images` runs outside the graphs."""

    def __init__(self, rows: int = 0, *, mrope: bool = False, two_way: bool = False) -> None:
        self.mrope = mrope
        self._rows = rows
        # By row, the RoPE position of text less its cache position: under MRoPE an image takes up
        # fewer. None while all are 0.
        self.shifts: Ints | None = None
        self.images: StepImages | None = None
        self._two_way = two_way

    def all_shifts(self) -> Ints:
        return np.zeros(self._rows, np.int32) if self.shifts is None else self.shifts

    def positions(self, plan: Plan) -> Ints:
        if self.shifts is None:
            return plan.positions
        return plan.positions + self.shifts[plan.rows].repeat(plan.counts)

    def for_attention(self, plan: Plan) -> Plan:
        return replace(plan, causal=False) if self.images and self.images.lookahead else plan

    def add_to(self, batch: ForwardBatch) -> ForwardBatch:
        """Once for each step."""
        images, self.images = self.images, None
        if images is None:
            return batch
        if images.rope is not None:
            own = torch.arange(len(images.rope), dtype=torch.int32, device=images.rope.device)
            batch = replace(batch, positions=own, rope=images.rope)
        return replace(batch, images=images.inputs, lookahead=images.lookahead)

    def rehearse(self, step_tokens: int, device: torch.device) -> Iterator[int]:
        """Sizes of steps that launch what only images need, each with the feed filled for it."""
        for tokens in (1, step_tokens) if self._two_way else ():
            last = torch.zeros(tokens, dtype=torch.int32, device=device)
            self.images = StepImages(None, lookahead=Lookahead(last, windowed_only=False))
            yield tokens
