"""Runs a projection with each token's own adapter: on torch's operators, or on a GPU's kernels."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.features.lora.stack import RANKS, Stack
from trunkline.workers.layers.parts import Projection
from trunkline.workers.runner.interface import Switch
from trunkline.workers.scheduler.plan import Ints


class LoRABackend(Protocol):
    switch: Switch  # on while the selected step has an adapter; only then is `run` called

    def select(self, token_slots: Ints, step_tokens: int) -> None:
        """For the steps from now on. Tokens past the array's end are the base model's."""

    def run(self, base: Projection, stack: Stack, x: Tensor, *, gated: bool) -> Tensor: ...


class PlainLoRA:
    def __init__(self, slots: int) -> None:
        self.switch = Switch((False, True))
        self._slots = slots
        self._tokens: dict[int, Tensor] = {}  # by slot

    def select(self, token_slots: Ints, step_tokens: int) -> None:
        used = np.unique(token_slots[token_slots < self._slots]).tolist()
        self._tokens = {s: torch.from_numpy(np.flatnonzero(token_slots == s)) for s in used}
        self.switch.on = bool(used)

    def run(self, base: Projection, stack: Stack, x: Tensor, *, gated: bool) -> Tensor:
        out = base(x)
        for slot, tokens in self._tokens.items():
            if ranks := int(stack.chunks[slot]) * RANKS:
                a, b = stack.a[slot, :ranks], stack.b[slot, :ranks]
                low = functional.linear(x[tokens], a.flatten(0, 1)).unflatten(1, (ranks, -1))
                parts = zip(low.unbind(2), b.split(list(stack.widths), 1), strict=True)
                out.index_add_(0, tokens, torch.cat([low @ b for low, b in parts], 1))
        if gated:
            gate, up = out.chunk(2, dim=1)
            return functional.silu(gate).mul_(up)
        return out
