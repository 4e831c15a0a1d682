"""Programmatic dependent launch: on Hopper a kernel may start while the one before it still runs.

A small step is hundreds of kernels of a few microseconds, so hiding each one's launch and first
loads behind its predecessor is most of its speed. Before `wait`, a kernel may read weights and the
step's uploaded arrays, and write nothing. Some program of every kernel must `wait`, so that its end
implies the end of all before it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def dependent(pdl: bool) -> dict[str, bool]:
    """A launch's options. Triton for ROCm refuses this one, even if false."""
    return {"launch_pdl": True} if pdl else {}


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Until the previous kernel has ended and its writes are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, sizes: tl.tensor) -> None:
    """Ask L2 for so many bytes from each address; both are multiples of 16. One for each thread."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
        "=r,l,r",
        [addresses.to(tl.int64), sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
