"""The backend of a GPU: a small upload when the mix changes, and two kernels a projection."""

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.device.streams import Stream
from trunkline.workers.device.traits import traits_of
from trunkline.workers.device.transfer import upload_into
from trunkline.workers.features.lora.kernels import expand, shrink, tiling_for
from trunkline.workers.features.lora.stack import Stack, segment_table
from trunkline.workers.layers.parts import Projection
from trunkline.workers.runner.interface import Switch
from trunkline.workers.scheduler.limits import MOST_STEP_TOKENS
from trunkline.workers.scheduler.plan import Ints

# Up to here the base product leaves the GPU room to run `shrink` beside it.
FORK_TOKENS = 256


class CudaLoRA:
    def __init__(self, slots: int, device: torch.device, tiled_for: int = 0) -> None:
        """`tiled_for`: treat all steps as of this size."""
        self._tiled_for = tiled_for
        self.switch = Switch((False, True))
        self._slots = slots
        self._pdl = traits_of(device).pdl
        self._side = Stream(device)
        table = segment_table(np.empty(0, np.int32), slots, MOST_STEP_TOKENS)
        self._segments = torch.from_numpy(table).to(device)

    def select(self, token_slots: Ints, step_tokens: int) -> None:
        self.switch.on = bool((token_slots < self._slots).any())
        if self.switch.on:
            table = segment_table(token_slots, self._slots, step_tokens)
            upload_into(self._segments[: len(table)], table)

    def run(self, base: Projection, stack: Stack, x: Tensor, *, gated: bool) -> Tensor:
        segments, side = self._segments, self._side
        tiling = tiling_for(self._tiled_for or len(x))
        if len(x) > FORK_TOKENS:
            out = base(x)
            low = shrink(x, stack, segments, tiling, pdl=self._pdl)
        else:
            with side.fork():
                low = shrink(x, stack, segments, tiling, pdl=False)
            out = base(x)
            side.join()
        return expand(out, low, stack, segments, tiling, gated=gated, pdl=self._pdl)
