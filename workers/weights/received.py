"""Tensors that a trainer has sent, listed and read like a checkpoint's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from trunkline.protocol.rollouts import TensorInfo
from trunkline.shared.tensor_index import StoredTensor
from trunkline.workers.weights.checkpoint import DTYPES, Listing, Part, text_name


def byte_size(info: TensorInfo) -> int:
    return math.prod(info.shape) * DTYPES[info.dtype].itemsize


def listed(infos: Iterable[TensorInfo]) -> dict[str, StoredTensor]:
    return {
        info.name: StoredTensor(Path("The update"), info.dtype, info.shape, 0, byte_size(info))
        for info in infos
    }


class Received(Listing):
    readable = True

    def __init__(self, tensors: Mapping[TensorInfo, Tensor], device: torch.device) -> None:
        super().__init__(listed(tensors))
        self._device = device
        self._values = {text_name(info.name): tensor for info, tensor in tensors.items()}

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        for part, target in zip(parts, targets, strict=True):
            whole = self._whole(part.name, part.expert)
            rows = (whole.T if part.transposed else whole)[part.rows.start : part.rows.stop]
            if part.row_shape:
                rows = rows[:, part.inputs.start : part.inputs.stop]
            target[: len(rows)] = rows
            target[len(rows) :] = 0

    def read_stored(self, name: str, expert: int | None = None) -> Tensor:
        return self._whole(name, expert).to(self._device, copy=True)  # it may be the trainer's own

    def _whole(self, name: str, expert: int | None) -> Tensor:
        whole = self._values[name].view(self.tensors[name].shape)
        return whole if expert is None else whole[expert]
