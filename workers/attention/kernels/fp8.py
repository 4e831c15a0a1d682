"""How attention on Hopper reads an FP8 cache: as it is, or for a library from a 16-bit copy."""

import triton
import triton.language as tl
from torch import Tensor

PEAK = tl.constexpr(256.0)  # that a query is scaled to


@triton.jit
def split_queries(q: tl.tensor) -> tl.tuple:
    """Two FP8 terms for each query, and its scale.

    One term would put errors of 2% into the results. Their sum has a bfloat16's precision.
    """
    q = q.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(q), 1), 1e-20) / PEAK
    q /= scale[:, None]
    rounded = q.to(tl.float8e4nv)
    return (rounded, (q - rounded.to(tl.float32)).to(tl.float8e4nv)), scale


@triton.constexpr_function
def _widening(e4m3: bool) -> str:
    """PTX for two pairs ($2) -> both first values ($0), and both second ones ($1)."""
    cvt = f"cvt.rn.f16x2.{'e4m3' if e4m3 else 'e5m2'}x2"
    regroup = "prmt.b32 word, $2, 0, 0x3120; mov.b32 {even, odd}, word;"
    return f"{{ .reg .b32 word; .reg .b16 even, odd; {regroup} {cvt} $0, even; {cvt} $1, odd; }}"


@triton.jit
def load_in_pairs(
    rows: tl.tensor,  # [BLOCK_N] where each token's values begin
    present: tl.tensor,  # [BLOCK_N]
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """The even and the odd values of each, in float16.

    A product wants them transposed, which the GPU does for 16 bits, but for 8 only byte by byte.
    """
    d = tl.arange(0, BLOCK_D // 2)[None, :]
    cells = rows.to(tl.pointer_type(tl.int16))[:, None] + d
    pairs = tl.load(cells, mask=present[:, None] & (d < DIM // 2), other=0)
    return tl.inline_asm_elementwise(
        _widening(rows.dtype.element_ty == tl.float8e4nv),
        "=r,=r,r",
        [pairs],
        dtype=(tl.float16, tl.float16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def _widen(
    cache: tl.tensor,
    pages: tl.tensor,
    kv_scales: tl.tensor,  # [2, KV heads] or None
    out: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,  # of one head's K or V in a page
) -> None:
    place, head, cells = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    page = tl.load(pages + place).to(tl.int64)
    values = tl.load(cache + page * PAGE_STRIDE + head * SIZE + cells).to(tl.float32)
    if kv_scales is not None:
        values *= tl.load(kv_scales + head)
    tl.store(out + (place * tl.num_programs(1) + head) * SIZE + cells, values)


def widen_pages(cache: Tensor, pages: Tensor, kv_scales: Tensor | None, out: Tensor) -> None:
    """Copy these pages of a layer's cache to the first ones of `out`."""
    _, _, heads, tokens, dim = cache.shape
    _widen[len(pages), 2 * heads](cache, pages, kv_scales, out, cache.stride(0), tokens * dim)
