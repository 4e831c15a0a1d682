"""Completes a step's inputs with what the device knows, and the host has not yet seen."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.runner.cells import Cells

BLOCK = 256


@triton.jit(do_not_specialize=["pitch"])
def _resolve(
    inputs: tl.tensor,  # [ARRAYS, pitch]
    last_tokens: tl.tensor,
    accepted: tl.tensor,  # [rows]
    out: tl.tensor,  # [pitch]
    pitch: int,
    ARRAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, inputs = index < pitch, inputs + index
    token = tl.load(inputs, mask=inside, other=0)
    row = tl.load(inputs + pitch, mask=inside, other=0)
    slack = tl.load(inputs + 2 * pitch, mask=inside, other=0)
    sampled = tl.load(last_tokens + (-1 - token), mask=token < 0)
    move = tl.minimum(tl.load(accepted + row, mask=slack > 0), slack)
    tl.store(out + index, tl.where(token < 0, sampled, token), mask=inside)
    for array in tl.static_range(3, ARRAYS):
        positions = inputs + array * pitch
        tl.store(positions, tl.load(positions, mask=slack > 0) + move, mask=slack > 0)


def resolve(inputs: Tensor, last_tokens: Tensor, cells: Cells) -> Tensor:
    """`inputs` has tokens, rows, slack, and then positions of each kind.

    Moves the positions on by the drafts that held. Returns the tokens, each `~cell` filled in.
    """
    arrays, pitch = inputs.shape
    out, programs = inputs.new_empty(pitch), triton.cdiv(pitch, BLOCK)
    _resolve[(programs,)](inputs, last_tokens, cells.accepted, out, pitch, arrays, BLOCK)
    return out
