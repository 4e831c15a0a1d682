"""The transport within one machine: receivers map the sender's staging buffer, once.

The cache itself is never mapped. A dead sender's memory lasts while another process has it mapped,
and its replacement needs that room. Torch's own sharing is not used: it travels by pickle, and
exposes whatever else lies in the same allocation.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from trunkline.workers.features.kv_transfer.messages import Offer
from trunkline.workers.features.kv_transfer.transport import TransferError, finish
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.scheduler.plan import Ints

CHUNK_BYTES = 48 * 2**20
SLOTS = 4
_HANDLE_BYTES = 64


class _Details(msgspec.Struct):
    machine: str
    handle: bytes


class _Driver:
    """The CUDA driver, in the context that is current where this is made."""

    def __init__(self) -> None:
        self._context = cuda.cuCtxGetCurrent()[1]

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
        """Its result, if it has one."""
        cuda.cuCtxSetCurrent(self._context)
        status, *results = function(*arguments)
        if status != cuda.CUresult.CUDA_SUCCESS:
            raise TransferError(f"{function.__name__} failed with {status.name}")
        return results[0] if results else None


def _array_interface(address: int, shape: tuple[int, ...]) -> dict[str, object]:
    """Shows NumPy or torch some bytes that it did not allocate."""
    return {"data": (address, False), "shape": shape, "typestr": "|u1", "version": 2}


def _bytes_of(handle: cuda.CUipcMemHandle) -> NDArray[np.uint8]:
    """A view. Not all releases of the bindings have a field for them."""
    interface = _array_interface(handle.getPtr(), (_HANDLE_BYTES,))
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class CudaIpcTransport:
    name = "cuda_ipc"

    def __init__(self, mover: PageMover) -> None:
        self._mover = mover
        self._driver = _Driver()
        shape = max(CHUNK_BYTES // mover.page_bytes, 1), mover.page_bytes
        self._staging = torch.empty(shape, dtype=torch.uint8, device=mover.device)

    def source(self) -> "CudaIpcSource":
        return CudaIpcSource(self._driver, self._mover, len(self._staging))

    def sink(self, offer: Offer) -> "CudaIpcSink":
        try:
            details = msgspec.msgpack.decode(offer.details, type=_Details)
            handle = cuda.CUipcMemHandle()
            _bytes_of(handle).data[:] = details.handle
        except ValueError as error:
            raise TransferError(f"its offer cannot be read: {error}") from error
        if details.machine != _machine():
            raise TransferError("it is on another machine")
        if offer.chunk_pages > len(self._staging):
            raise TransferError("its chunks are too large")
        return CudaIpcSink(self._driver, self._mover, self._staging, handle)


class CudaIpcSource:
    slots = SLOTS

    def __init__(self, driver: _Driver, mover: PageMover, chunk_pages: int) -> None:
        shape = SLOTS, chunk_pages, mover.page_bytes
        address = driver.call(cuda.cuMemAlloc, math.prod(shape))  # it lasts as long as the process
        handle = driver.call(cuda.cuIpcGetMemHandle, address)
        details = msgspec.msgpack.encode(_Details(_machine(), _bytes_of(handle).tobytes()))
        self.offer = Offer(chunk_pages, SLOTS // 2, details)
        self._mover = mover
        memory = SimpleNamespace(__cuda_array_interface__=_array_interface(int(address), shape))
        self._buffers = torch.as_tensor(memory, device=mover.device)

    async def pack(self, pages: Ints, slot: int) -> memoryview:
        await finish(self._mover.gather(pages, self._buffers[slot]))
        return memoryview((slot * self._buffers.stride(0)).to_bytes(8))


class CudaIpcSink:
    lanes = 1

    def __init__(
        self, driver: _Driver, mover: PageMover, staging: torch.Tensor, handle: cuda.CUipcMemHandle
    ) -> None:
        self._driver = driver
        self._mover = mover
        self._staging = staging
        flags = int(cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        self._mapped = int(driver.call(cuda.cuIpcOpenMemHandle, handle, flags))

    async def unpack(self, chunk: memoryview, pages: Ints) -> None:
        # Not through torch, which would open a context on the sender's GPU. The driver refuses a
        # range that is not mapped.
        rows = self._staging[: len(pages)]
        source = self._mapped + int.from_bytes(chunk)
        stream = torch.cuda.current_stream(rows.device).cuda_stream
        self._driver.call(cuda.cuMemcpyDtoDAsync, rows.data_ptr(), source, rows.numel(), stream)
        copy = self._mover.scatter(pages, rows)
        copy.precede_steps()  # on this thread, those are the next chunk's copy to the same rows
        await finish(copy)

    def close(self) -> None:
        self._mover.launched().wait()
        with suppress(TransferError):  # then it stays mapped, which is no reason to stop serving
            self._driver.call(cuda.cuIpcCloseMemHandle, self._mapped)


def _machine() -> str:
    """The same in all of a machine's containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()
