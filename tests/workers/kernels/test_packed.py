"""Attention over packed sequences, against its formula."""

import pytest
import torch

from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.layers.encoder import packed


@pytest.mark.parametrize("window", [None, 0, 2])
def test_a_token_sees_its_own_sequence_both_ways(window):
    lengths = [7, 0, 1, 4, 0]
    q, k, v = torch.randn(15, 6, 8, generator=torch.Generator().manual_seed(0)).chunk(3, dim=1)
    ours = PlainKernels().attend_packed(q, k, v, packed(lengths, HOST), 0.3, window)

    owner, place = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(12)
    hidden = owner[:, None] != owner
    if window is not None:
        hidden |= (place[:, None] - place).abs() > window
    scores = torch.einsum("ihd,jhd->hij", q[:12], k[:12]).mul(0.3).masked_fill(hidden, -torch.inf)
    expected = torch.einsum("hij,jhd->ihd", scores.softmax(2), v[:12])
    torch.testing.assert_close(ours[:12], expected.flatten(1))
