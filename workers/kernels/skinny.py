"""Linear layers and norms for steps of a few tokens, where reading the weights is all the work."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.chain import let_next_start, wait

MAX_TOKENS = 16  # one tensor-core tile


@dataclass(frozen=True)
class SkinnyTiling:
    outputs: int = 16
    inputs: int = 256
    warps: int = 4
    stages: int = 4
    prefetch_bytes: int = 8 << 20  # of a weight, pulled into L2 while earlier kernels run


@triton.jit
def _prefetch(
    rows: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, THREADS: tl.constexpr
) -> None:
    """Ask L2 for the first WIDTH 16-bit values of ROWS rows, a piece per thread."""
    PIECES: tl.constexpr = THREADS // ROWS
    thread = tl.arange(0, THREADS)
    pieces = rows + thread // PIECES * K + thread % PIECES * (WIDTH // PIECES)
    sizes = tl.full([THREADS], 2 * WIDTH // PIECES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
        "=r,l,r",
        [pieces.to(tl.int64), sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x: tl.tensor,  # [tokens, K]
    weight: tl.tensor,  # [N, K], or if GATED [2 * N, K]
    out: tl.tensor,  # [tokens, N]
    bias: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    THREADS: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_N
    weight += first.to(tl.int64) * K
    let_next_start(CHAIN)
    if PREFETCH_K:
        _prefetch(weight, K, BLOCK_N, PREFETCH_K, THREADS)
        if GATED:
            _prefetch(weight + N * K, K, BLOCK_N, PREFETCH_K, THREADS)
    wait(CHAIN)

    m, n, k = tl.arange(0, 16), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    xs = x + m[:, None] * K + k[None, :]
    ws = weight + n[None, :] * K + k[:, None]
    total = tl.zeros([16, BLOCK_N], tl.float32)
    up = tl.zeros([16, BLOCK_N], tl.float32)
    for offset in range(0, K, BLOCK_K):
        values = tl.load(xs + offset, mask=m[:, None] < tokens, other=0.0)
        total = tl.dot(values, tl.load(ws + offset), total)
        if GATED:
            up = tl.dot(values, tl.load(ws + N * K + offset), up)
    if bias is not None:
        total += tl.load(bias + first + n)[None, :]
        if GATED:
            up += tl.load(bias + N + first + n)[None, :]
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(out + m[:, None] * N + first + n[None, :], total, mask=m[:, None] < tokens)


@triton.jit
def _add_norm(
    x: tl.tensor,  # [tokens, SIZE], becomes the norm
    residual: tl.tensor,  # [tokens, SIZE], becomes the sum
    weight: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    let_next_start(CHAIN)
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    scale = tl.load(weight + column, mask=inside).to(tl.float32)
    wait(CHAIN)
    cells = tl.program_id(0) * SIZE + column
    total = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
    tl.store(residual + cells, total, mask=inside)
    inverse = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    tl.store(x + cells, total * inverse * scale, mask=inside)


class SkinnyKernels:
    def __init__(self, tiling: SkinnyTiling, chain: bool) -> None:
        self._tiling = tiling
        self._chain = chain

    def takes(self, x: Tensor, weight: Tensor) -> bool:
        outputs, inputs = weight.shape
        whole_tiles = outputs % (2 * self._tiling.outputs) == 0 and inputs % 64 == 0
        return len(x) <= MAX_TOKENS and whole_tiles

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: bool) -> Tensor:
        tiling = self._tiling
        rows, inputs = weight.shape
        outputs = rows // 2 if gated else rows
        out = x.new_empty((len(x), outputs))
        prefetch = min(inputs, tiling.prefetch_bytes // (2 * rows)) // 128 * 128
        _linear[(outputs // tiling.outputs,)](
            x,
            weight,
            out,
            bias,
            len(x),
            N=outputs,
            K=inputs,
            GATED=gated,
            BLOCK_N=tiling.outputs,
            BLOCK_K=min(tiling.inputs, inputs & -inputs),
            PREFETCH_K=prefetch if self._chain else 0,
            THREADS=32 * tiling.warps,
            CHAIN=self._chain,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=self._chain,
        )
        return out

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        block = triton.next_power_of_2(len(weight))
        _add_norm[(len(x),)](
            x,
            residual,
            weight,
            eps,
            SIZE=len(weight),
            BLOCK=block,
            CHAIN=self._chain,
            num_warps=min(max(block // 512, 1), 16),
            launch_pdl=self._chain,
        )
