"""Carries grammars' token masks to the device while the forward pass runs."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.grammar.grammars import Grammars
from workers.scheduler.plan import Ints


@dataclass(frozen=True, slots=True)
class Masks:
    samples: NDArray[np.intp]  # which of the step's samples have one
    bits: Tensor  # int32 [len(samples), ceil(vocab / 32)]


class MaskBuffer:
    """One buffer is enough: masks are filled only after the previous step's tokens are read."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        cuda = device.type == "cuda"
        self._host = torch.empty((rows, -(-vocab_size // 32)), dtype=torch.int32, pin_memory=cuda)
        self._device = self._host.to(device)
        self._stream = torch.cuda.Stream(device) if cuda else None

    def fill(self, grammars: Grammars, rows: Ints, samples: NDArray[np.intp]) -> Masks:
        host, bits = self._host[: len(samples)], self._device[: len(samples)]
        grammars.fill(rows[samples], host.numpy())
        if self._stream:
            with torch.cuda.stream(self._stream):
                bits.copy_(host, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._stream)
        return Masks(samples, bits)
