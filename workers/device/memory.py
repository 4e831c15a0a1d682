"""The host's memory: how much there is, and buffers that a device reads without the host's help."""

import atexit
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

_TOUCHING_THREADS = 8


def host_memory() -> int:
    """What is available, within a container's limit if there is one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such file, or "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return int(available)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor, in memory from which `device` copies asynchronously. For any thread."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # or this thread would open a context on the first GPU
        return tensor.pin_memory()


def host_buffer(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    """Large and uint8. For a GPU it is pinned for as long as the process lasts.

    Raises MemoryError.
    """
    try:
        memory = mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(str(error)) from error
    buffer = torch.frombuffer(memory, dtype=torch.uint8).view(rows, row_bytes)
    if device.type == "cuda":
        _pin(memory, buffer)
    return buffer


def _pin(memory: mmap.mmap, buffer: Tensor) -> None:
    """Torch's own pinned memory is rounded up to a power of two, and faulted in on one thread."""
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    parts = np.array_split(buffer.numpy().reshape(-1)[:: mmap.PAGESIZE], _TOUCHING_THREADS)
    with ThreadPoolExecutor(_TOUCHING_THREADS) as threads:
        list(threads.map(lambda part: part.fill(0), parts))
    if error := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.numel(), 0)):
        raise MemoryError(f"CUDA could not pin it (error {error})")
    # Kept until then: CUDA would refuse to pin whatever took its addresses, and a collection that
    # unpinned it could fall within a graph's capture.
    atexit.register(lambda: torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr()))
