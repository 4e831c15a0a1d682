"""A step's items of work on the device, and the partial results that they leave to be merged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from trunkline.workers.attention.kernels.paged import merge
from trunkline.workers.attention.work import Header, Tile, WorkPlanner
from trunkline.workers.device.traits import traits_of
from trunkline.workers.device.transfer import upload_into
from trunkline.workers.kernels.pdl import dependent
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan

NARROW_ONLY = 8  # steps of up to this many tokens skip the wide kernel's launch
MERGE_TOKENS, MERGE_BLOCK = 128, 512


@dataclass(frozen=True)
class Tiling:
    rows: int  # queries times the heads that a program takes of each
    block: int
    warps: int
    stages: int
    shortest: int
    programs_per_sm: int  # what splitting aims for


class Launch(NamedTuple):
    which: Header
    tiling: Tiling
    programs: int  # a guess: they loop if there are more jobs, and leave if there are fewer
    alongside: bool  # the other list's kernel comes just before
    invariant: bool = False  # a query's bits must not depend on the others in its tile


class WorkList:
    planner = WorkPlanner

    def __init__(
        self,
        tilings: tuple[Tiling, Tiling],  # narrow and wide
        group: int,  # the heads that a program takes
        result: tuple[int, int],  # a token's heads, and each one's values
        limits: Limits,
        dtype: torch.dtype,
        cache: LayerCache,  # of any of the layers: rows that share pages in one do in all
        window: int | None,
    ) -> None:
        device = cache.pages.device
        sms = traits_of(device).multiprocessors
        self._table = cache.host_table
        self._tilings = tilings
        self._groups = triton.cdiv(result[0], group)
        self._rows = limits.rows
        self._pdl = traits_of(device).pdl
        narrow, wide = (self._tile(tiling, group, sms) for tiling in tilings)
        self._planner = self.planner(narrow, wide, window)
        words = self._planner.most_words(limits.step_tokens)
        partials = self._planner.most_partials(limits.step_tokens)
        self.work = torch.zeros(words, dtype=torch.int32, device=device)
        self.partials = torch.empty((partials, *result), dtype=dtype, device=device)
        self.log_totals = torch.empty((partials, result[0]), dtype=torch.float32, device=device)

    def prepare(self, plan: Plan, skip: slice | None = None) -> None:
        use_wide = len(plan.tokens) > NARROW_ONLY
        work = self._planner.plan(plan, self._table, use_wide=use_wide, skip=skip)
        if work is not None:
            upload_into(self.work[: len(work)], work)

    def launches(self, tokens: int) -> Iterator[Launch]:
        """The wide kernel is bound by arithmetic and the narrow one by memory, so they overlap."""
        narrow, wide, use_wide = self._planner.narrow, self._planner.wide, tokens > NARROW_ONLY
        if use_wide:
            items = 2 * triton.cdiv(tokens, wide.queries) + wide.items
            yield Launch(Header.WIDE, self._tilings[1], items * self._groups, alongside=False)
        items = min(tokens, self._rows) + narrow.items
        yield Launch(Header.NARROW, self._tilings[0], items * self._groups, alongside=use_wide)

    def merge(self, out: Tensor) -> None:
        _, heads, dim = self.partials.shape
        merge[(min(len(out), MERGE_TOKENS), triton.cdiv(heads * dim, MERGE_BLOCK))](
            out,
            self.work,
            self.partials,
            self.log_totals,
            HEADS=heads,
            DIM=dim,
            BLOCK=MERGE_BLOCK,
            PDL=self._pdl,
            **dependent(self._pdl),
        )

    def _tile(self, tiling: Tiling, group: int, sms: int) -> Tile:
        items = triton.cdiv(sms * tiling.programs_per_sm, self._groups)
        return Tile(tiling.rows // group, tiling.block, tiling.shortest, items)
