"""Maps a tensor that another process holds on this rank's GPU, through CUDA IPC."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trunkline.protocol.rollouts import SharedTensor


def own_handle(handles: Mapping[str, SharedTensor], device: torch.device) -> SharedTensor:
    """Raises ValueError."""
    if device.type != "cuda":
        raise ValueError("`ipc_handles` need a worker on a GPU; broadcast over gloo instead")
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    if uuid not in handles:
        raise ValueError(f"`ipc_handles` has none for the GPU {uuid}")
    return handles[uuid]


def open_shared(
    shared: SharedTensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """The call that torch.multiprocessing makes once it has unpickled these same values."""
    storage = torch.UntypedStorage._new_shared_cuda(
        device.index,
        shared.handle,
        shared.size,
        shared.offset,
        shared.counter_handle,
        shared.counter_offset,
        shared.event_handle,
        shared.event_sync,
    )
    raw = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    start, size = shared.start * dtype.itemsize, math.prod(shape) * dtype.itemsize
    return raw[start : start + size].view(dtype).view(shape)
