"""A step's items of work on the device, and the partial results that they leave to be merged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from workers.attention.work import Header, Tile, WorkPlanner
from workers.kernels.attention import merge
from workers.kernels.chain import can_chain
from workers.runner.transfer import upload_into
from workers.scheduler.plan import Ints, Plan
from workers.scheduler.scheduler import Limits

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


class WorkList:
    def __init__(
        self,
        tilings: tuple[Tiling, Tiling],  # narrow and wide
        group: int,  # the heads that a program takes
        result: tuple[int, int],  # a token's heads, and each one's values
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        cuda = device.type == "cuda"  # else Triton's interpreter, in tests
        sms = torch.cuda.get_device_properties(device).multi_processor_count if cuda else 4
        self._tilings = tilings
        self._groups = triton.cdiv(result[0], group)
        self._rows = limits.rows
        self._chain = can_chain(device)
        self._planner = WorkPlanner(*(self._tile(tiling, group, sms) for tiling in tilings))
        words = self._planner.most_words(limits.step_tokens)
        partials = self._planner.most_partials(limits.step_tokens)
        self.work = torch.zeros(words, dtype=torch.int32, device=device)
        self.partials = torch.empty((partials, *result), dtype=dtype, device=device)
        self.log_totals = torch.empty((partials, result[0]), dtype=torch.float32, device=device)

    def prepare(self, plan: Plan, page_table: Ints, skip: slice | None = None) -> None:
        use_wide = len(plan.tokens) > NARROW_ONLY
        work = self._planner.plan(plan, page_table, use_wide=use_wide, skip=skip)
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
            CHAIN=self._chain,
            launch_pdl=self._chain,
        )

    def _tile(self, tiling: Tiling, group: int, sms: int) -> Tile:
        items = triton.cdiv(sms * tiling.programs_per_sm, self._groups)
        return Tile(tiling.rows // group, tiling.block, tiling.shortest, items)


def has_shared_memory(device: torch.device, size: int) -> bool:
    """For one program."""
    properties: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return properties is None or properties.shared_memory_per_block_optin >= size
