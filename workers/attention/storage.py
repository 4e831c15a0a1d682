"""A GPU's KV pages, and its copy of the page table."""

import numpy as np
import torch

from shared.child import StartupError
from workers.kernels.cache import copy_pages
from workers.runner.transfer import upload
from workers.scheduler.plan import Ints, Plan
from workers.scheduler.scheduler import Limits

COPY_BLOCK = 4096


class Storage:
    def __init__(
        self,
        layers: int,
        page_shape: tuple[int, ...],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        e4m3 = device.type == "cuda" and dtype == torch.float8_e4m3fn
        if e4m3 and torch.cuda.get_device_capability(device) < (8, 9):
            raise StartupError(
                "--kv-cache-dtype fp8_e4m3 needs a GPU of compute capability 8.9 or later; use "
                "fp8_e5m2 on this one."
            )
        self.pages = torch.zeros((layers, limits.pages, *page_shape), dtype=dtype, device=device)
        self.layers = self.pages.unbind()
        self.table = torch.zeros(limits.table_shape, dtype=torch.int32, device=device)
        self._copy(np.zeros((2, 1), np.int32))  # compiles the kernel

    def apply(self, plan: Plan) -> None:
        if plan.page_edits.size:
            rows, indices, pages = plan.page_edits
            edits = np.array((rows * self.table.shape[1] + indices, pages))
            cells, values = upload(edits, self.table.device).unbind()
            self.table.view(-1).index_put_((cells,), values)
        if plan.page_copies.size:
            self._copy(plan.page_copies)

    def _copy(self, copies: Ints) -> None:
        (layers, pages), size = self.pages.shape[:2], self.pages.stride(1)
        grid = copies.shape[1], layers, -(-size // COPY_BLOCK)
        copy_pages[grid](self.pages, upload(copies, self.table.device), pages, size, COPY_BLOCK)
