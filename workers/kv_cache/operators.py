"""What is done to whole pages, and the CPU's version. A `run` is uint8 [planes, pages, width]."""

from typing import Protocol

import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.kv_cache.spec import CacheSpec


class PageOperators(Protocol):
    kind: str  # of device, whose attention decides `page_shape`

    def page_shape(self, spec: CacheSpec) -> tuple[int, ...]: ...

    def allocate(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        """A run."""

    def copy(self, run: Tensor, copies: Tensor) -> None:
        """`copies` is int32 [2, copies]: sources, and destinations that are not among them."""

    def move(self, run: Tensor, rows: Tensor, pages: Tensor, first: int, *, gather: bool) -> None:
        """Between page `pages[first + i]` and row i of `rows`, which is [rows, planes * width]."""


class PlainPageOperators:
    kind = "cpu"

    def page_shape(self, spec: CacheSpec) -> tuple[int, ...]:
        return PAGE_SIZE, spec.values  # a token's keys, then its values

    def allocate(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        # Only written slots are read, so the rest cost no memory yet.
        return torch.empty(shape, dtype=torch.uint8, device=device)

    def copy(self, run: Tensor, copies: Tensor) -> None:
        sources, destinations = copies
        run[:, destinations] = run[:, sources]

    def move(self, run: Tensor, rows: Tensor, pages: Tensor, first: int, *, gather: bool) -> None:
        index = pages[first : first + len(rows)].numpy()
        by_plane = rows.unflatten(1, (len(run), -1)).transpose(0, 1).numpy()
        if gather:
            by_plane[:] = run.numpy()[:, index]
        else:
            run.numpy()[:, index] = by_plane
