"""Gives a device's memory back for a while. Addresses stay, so captured graphs remain valid."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from trunkline.shared.child import StartupError


class GpuRegions:
    """torch-memory-saver maps and unmaps the memory behind what is allocated in a region."""

    def __init__(self, device: torch.device) -> None:
        try:
            from torch_memory_saver import torch_memory_saver
        except ImportError as error:
            raise StartupError(
                "--enable-sleep-mode needs the `sleep` extra: pip install 'trunkline[sleep]'."
            ) from error
        torch.cuda.set_device(device)
        torch_memory_saver.hook_mode = "torch"  # its other mode needs LD_PRELOAD
        torch_memory_saver.retain_cpu_backup = True  # pinning it anew would take most of the time
        self._saver = torch_memory_saver
        self._device = device
        self._sizes: Counter[str] = Counter()

    @contextmanager
    def region(self, tag: str, *, kept: bool) -> Iterator[None]:
        """What is `kept` sleeps in host memory. The rest wakes with any contents."""
        before = self._reserved_bytes()
        with self._saver.region(tag, enable_cpu_backup=kept):
            yield
        self._sizes[tag] += self._reserved_bytes() - before

    def release(self, tag: str) -> None:
        torch.cuda.synchronize(self._device)
        self._saver.pause(tag)
        torch.cuda.empty_cache()

    def lacking_bytes(self, tags: Iterable[str]) -> int:
        """To restore these. The library would end the process."""
        free, _ = torch.cuda.mem_get_info(self._device)
        return max(sum(self._sizes[tag] for tag in tags) - free, 0)

    def restore(self, tag: str) -> None:
        self._saver.resume(tag)

    def _reserved_bytes(self) -> int:
        """A region keeps the blocks that were freed in it, and maps them too when it wakes."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._device)


def region(regions: GpuRegions | None, tag: str, *, kept: bool) -> AbstractContextManager[None]:
    return regions.region(tag, kept=kept) if regions else nullcontext()


def discard(tensor: Tensor) -> None:
    """Give the pages within a host tensor's storage to the system. They come back as zeros."""
    storage, libc = tensor.untyped_storage(), ctypes.CDLL(None)
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
