"""Copies between host and device that never wait for the device.

They pass through torch's cache of pinned buffers, which reuses one only once its copy is done.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_into(destination: Tensor, array: NDArray[Any]) -> None:
    host = torch.from_numpy(array)
    destination.copy_(host.pin_memory() if destination.is_cuda else host, non_blocking=True)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.Event(tensors[0].device) if tensors[0].is_cuda else None
        if self._done:
            self._done.record()

    def wait(self) -> list[NDArray[Any]]:
        if self._done:
            self._done.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
