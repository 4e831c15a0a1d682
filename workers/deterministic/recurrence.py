"""A GPU's recurrent layers, page by page, in one kernel for prompts and decoding alike.

A token reads the matrix as its page began, and the updates since as the log rounds them. Each has
its place in a tile of one page, be it new or from the log.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.attention.kernels.paged import PAGE
from trunkline.workers.attention.recurrent.cuda import CudaRecurrence, Tiling
from trunkline.workers.attention.recurrent.kernels.lookup import LONG, SPANS, find, find_rows, item
from trunkline.workers.attention.recurrent.kernels.scan import load_gates
from trunkline.workers.attention.recurrent.layer import RecurrentLayer, Scan
from trunkline.workers.attention.recurrent.work import Header
from trunkline.workers.kernels.pdl import let_next_start, wait

PAGES = Tiling(values=0, warps=4, stages=1, programs_per_sm=32)


@triton.jit(do_not_specialize=["listed", "table_width", "pool"])
def _scan_pages(
    listed: int,  # SPANS: up to the end of each one's first page. LONG: from there on
    mixed: tl.tensor,  # the others as for `scan.step`
    gates: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    least_step: float,
    most_step: float,
    skip: tl.tensor,
    work: tl.tensor,
    floats: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_width: int,
    pool: int,
    matrix_at: int,
    keys_at: int,
    updates_at: int,
    decays_at: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is a span, and BLOCK rows of one head's matrix.

    It takes two launches, or a job could write its last page's log while another reads the first's.
    """
    BLOCKS: tl.constexpr = V // BLOCK
    SHARERS: tl.constexpr = HEADS // KEY_HEADS
    NARROW: tl.constexpr = mixed.dtype.element_ty
    let_next_start(PDL)
    n, d, b = tl.arange(0, PAGE), tl.arange(0, K)[None, :], tl.arange(0, BLOCK)
    for job in range(tl.program_id(0), tl.load(work + listed) * HEADS * BLOCKS, tl.num_programs(0)):
        first, length, start, row, _ = item(work, listed, job // (HEADS * BLOCKS))
        tile, head, top = job % (HEADS * BLOCKS), job // BLOCKS % HEADS, job % BLOCKS * BLOCK
        key_head, pages = head // SHARERS, table + row * table_width
        final = (start + length - 1) // PAGE
        begin = tl.where(listed == LONG, start // PAGE + 1, tl.maximum(start - 1, 0) // PAGE)
        end = tl.where(listed == SPANS, start // PAGE, final)
        cells = find_rows(floats, matrix_at, tile, pages, pool, PLANES, SLOT_BYTES, BLOCK, K, 0) + d
        updates = find_rows(values, updates_at, head, pages, pool, PLANES, SLOT_BYTES, PAGE, V, top)
        wait(PDL)
        matrix = tl.load(cells, mask=tl.zeros_like(b)[:, None] < begin, other=0.0)

        for page in range(begin, end + 1):
            place = page * PAGE - start  # in the span, of the page's first token
            low, high = tl.maximum(-place, 0), tl.minimum(length - place, PAGE)
            old, new = n < low, (n >= low) & (n < high)
            token = first + tl.where(new, place + n, 0)
            side = page % 2 * KEY_HEADS + key_head
            keys = find_rows(values, keys_at, side, pages, pool, PLANES, SLOT_BYTES, PAGE, K, 0) + d
            line = decays_at + (page % 2 * HEADS + head) * PAGE
            logged_sums = find(floats, line, pages, pool, PLANES, SLOT_BYTES) + n
            qkv = mixed + token[:, None] * (2 * KEY_HEADS * K + HEADS * V)
            q = tl.load(qkv + key_head * K + d, mask=new[:, None], other=0.0)
            k = tl.load(qkv + (KEY_HEADS + key_head) * K + d, mask=new[:, None], other=0.0)
            k = tl.where(old[:, None], tl.load(keys, mask=old[:, None], other=0.0), k)
            own = head * V + top + b[None, :]
            v = tl.load(qkv + 2 * KEY_HEADS * K + own, mask=new[:, None], other=0.0)
            u = tl.load(updates + b[None, :], mask=old[:, None], other=0.0)
            sums = tl.load(logged_sums, mask=old, other=0.0)
            constants = rates, step_bias, least_step, most_step
            decays, strengths = load_gates(
                gates + token * GATE_STRIDE, head, constants, HEADS, DELTA
            )
            total = tl.sum(tl.where(n == low - 1, sums, 0.0))
            for at in range(low, high):
                total += tl.sum(tl.where(n == at, decays, 0.0))
                sums = tl.where(n == at, total, sums)

            seen = new[:, None] & (n[:, None] >= n[None, :])
            between = tl.exp(tl.where(seen, sums[:, None] - sums[None, :], -float("inf")))
            before, faded = matrix.to(NARROW).T, tl.exp(sums)[:, None]
            if DELTA:
                errors = strengths[:, None] * (v - faded * tl.dot(k, before))
                overlaps = (tl.dot(k, k.T) * between * strengths[:, None]).to(NARROW)
                for at in range(low, high):
                    u = tl.where(n[:, None] == at, (errors - tl.dot(overlaps, u)).to(NARROW), u)
            else:
                u = tl.where(new[:, None], (strengths[:, None] * v).to(NARROW), u)
            result = tl.dot((tl.dot(q, k.T) * between).to(NARROW), u, faded * tl.dot(q, before))
            if skip is not None:
                result += v * tl.load(skip + head)
            tl.store(out + token[:, None] * (HEADS * V) + own, result, mask=new[:, None])

            tl.debug_barrier()  # all threads have read the log
            if page < final:
                kept = (u * tl.exp(total - sums)[:, None]).to(NARROW)
                matrix = tl.dot(kept.T, k, matrix * tl.exp(total))
            else:
                tl.store(updates + b[None, :], u, mask=new[:, None])
                if top == 0:
                    tl.store(logged_sums, sums, mask=new)
                    if head % SHARERS == 0:
                        tl.store(keys, k, mask=new[:, None])
        if begin < final:
            tl.store(cells, matrix)

    if tl.program_id(0) == 0:
        wait(PDL)


class PageRecurrence(CudaRecurrence):
    def _scan(self, layer: RecurrentLayer, scan: Scan, mixed: Tensor, gates: Tensor) -> Tensor:
        spec, tokens = layer.state, len(mixed)
        out = mixed.new_empty(tokens, spec.heads * spec.value_dim)
        block = min(spec.value_dim & -spec.value_dim, 32 if spec.key_dim <= 128 else 16)
        spans = {Header.SPANS: min(tokens, self._rows), Header.LONG: min(tokens // 2, 4)}
        for listed, guess in spans.items():
            if programs := self._programs(PAGES, guess * out.shape[1] // block):
                _scan_pages[(programs,)](
                    int(listed), mixed, gates, out, scan.rates, scan.step_bias, *scan.step_limits,
                    scan.skip, self._work, *self._state(layer, mixed.dtype), gates.stride(0),
                    spec.heads, spec.key_heads, spec.key_dim, spec.value_dim, scan.delta, block,
                    **self._options(PAGES),
                )  # fmt: skip
        return out

    def _options(self, tiling: Tiling) -> dict[str, int]:
        """Or the compiler could fuse a product and a sum in only some copies of a loop's body."""
        return super()._options(tiling) | {"enable_fp_fusion": False}
