"""A rank's place in a trainer's torch.distributed group, beside the worker's own group."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist  # where `torch.distributed` has its classes from

from trunkline.protocol.rollouts import Join
from trunkline.workers.device.traits import HOST
from trunkline.workers.parallel.group import Group

TIMEOUT = timedelta(seconds=300)  # to meet the trainer, and for each of its broadcasts


class TrainerGroup:
    """Every call may block, or raise RuntimeError. Only tensors' bytes are ever exchanged."""

    def __init__(self, join: Join, own: Group, device: torch.device, *, spans: bool) -> None:
        """`spans`: the worker's ranks are on several machines."""
        if join.backend == "nccl" and device == HOST:
            raise ValueError('A worker on the CPU needs "backend": "gloo"')
        if torch.distributed.is_initialized() and not spans and not _is_local(join.host):
            raise ValueError(
                "Several ranks on one machine use only loopback, so the trainer must be on that "
                "machine; update from a folder instead"
            )
        self._device = device if join.backend == "nccl" else HOST
        store: dist.Store = dist.TCPStore(join.host, join.port, join.size, timeout=TIMEOUT)
        # The keys of a named group that a trainer makes beside its default one, as for SGLang.
        for prefix in (join.group, f"{join.group}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        rank = join.first_rank + own.rank
        self._backend: dist.ProcessGroupGloo | dist.ProcessGroupNCCL
        if join.backend == "gloo":
            self._backend = dist.ProcessGroupGloo(store, rank, join.size, TIMEOUT)
        else:
            # Without it, torch starts a watchdog that ends this process when the trainer dies.
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._backend = dist.ProcessGroupNCCL(store, rank, join.size, options)

    def receive(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """The next broadcast of rank 0."""
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._backend.broadcast(tensor, 0).wait(TIMEOUT)  # type: ignore[union-attr]
        return tensor

    def close(self) -> None:
        """Without waiting for the trainer, whose next broadcast fails."""
        self._backend.abort()
        del self._backend


def _is_local(host: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((host, 0))
        return True
    return False
