"""Packing a weight never costs accuracy."""

import pytest
import torch

from trunkline.workers.device.traits import host_has_bfloat16
from trunkline.workers.kernels.plain import Blocked, PlainKernels

WEIGHTS = {
    "float32": lambda noise: noise,
    "bfloat16": lambda noise: (noise * 0.02).bfloat16().float(),
    "float16": lambda noise: noise.half().float(),
    "too large for float16": lambda noise: (noise * 1e5).bfloat16().float(),
    "too small for float16": lambda noise: (noise * 1e-6).bfloat16().float(),
}


@pytest.mark.parametrize("tokens", [1, 7, 130])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_packed_product_has_the_accuracy_of_float32(kind, tokens):
    rng = torch.Generator().manual_seed(0)
    weight = WEIGHTS[kind](torch.randn(203, 601, generator=rng))
    x = torch.randn(tokens, 601, generator=rng) * 1e6  # beyond float16's range
    bias = torch.randn(203, generator=rng) * weight.std() * 1e6
    exact = x.double() @ weight.double().T + bias

    kernels = PlainKernels()
    out = kernels.linear(x, kernels.pack(weight), bias)
    assert (out - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="FBGEMM needs x86")
def test_weights_from_sixteen_bit_checkpoints_are_packed():
    noise = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    packed = {
        kind
        for kind, make in WEIGHTS.items()
        if not isinstance(PlainKernels().pack(make(noise)), torch.Tensor)
    }
    assert packed == {"bfloat16", "float16"}


@pytest.mark.skipif(not host_has_bfloat16(), reason="needs AMX or AVX-512 BF16")
@pytest.mark.parametrize("tokens", [0, 1, 7, 130])
def test_bfloat16_in_blocks_rounds_only_its_result(tokens):
    rng, kernels = torch.Generator().manual_seed(0), PlainKernels(onednn=True)
    shapes = (203, 601), (tokens, 700), (203,)
    weight, wide, bias = (torch.randn(shape, generator=rng).bfloat16() for shape in shapes)
    packed, x = kernels.pack(weight), wide[:, 99:]
    assert isinstance(packed, Blocked) and kernels.unpack(packed).equal(weight)
    exact = x.double() @ weight.double().T + bias
    assert (kernels.linear(x, packed, bias) - exact).norm() <= 2**-8 * exact.norm()
