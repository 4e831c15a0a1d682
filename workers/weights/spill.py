"""Where a CPU's parameters sleep: in a file without a name, which goes with the process."""

import tempfile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.workers.device.sleep import discard
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.weights.parameters import Matrix, Parameters


class Spill:
    def __init__(self, parameters: Parameters, kernels: Kernels) -> None:
        """Frees them only once all are written. Raises OSError."""
        self._kernels = kernels
        self._file = tempfile.TemporaryFile("w+b")  # noqa: SIM115 (until `restore`)
        held = parameters.held()
        plain = (each.weight if isinstance(each, Matrix) else each for each in held)
        tensors = (each for each in plain if isinstance(each, Tensor))
        self._tensors = [*{each.untyped_storage().data_ptr(): each for each in tensors}.values()]
        self._packed: list[tuple[Matrix, torch.Size, torch.dtype]] = []
        for tensor in self._tensors:
            self._file.write(_bytes(tensor).data)
        for each in held:
            if isinstance(each, Matrix) and not isinstance(each.weight, Tensor):
                unpacked = kernels.unpack(each.weight).contiguous()
                self._file.write(_bytes(unpacked).data)
                self._packed.append((each, unpacked.shape, unpacked.dtype))
        self._file.flush()

        for tensor in self._tensors:
            discard(tensor)
        for matrix, _, _ in self._packed:
            matrix.weight = torch.empty(0)

    def restore(self) -> None:
        with self._file as file:
            file.seek(0)
            for tensor in self._tensors:
                file.readinto(_bytes(tensor).data)
            for matrix, shape, dtype in self._packed:
                unpacked = torch.empty(shape, dtype=dtype)
                file.readinto(_bytes(unpacked).data)
                matrix.weight = self._kernels.pack(unpacked)


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
