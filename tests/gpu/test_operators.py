"""The GPU's operators against the plain ones in float32."""

import pytest
import torch
from torch.nn import functional

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.plain import PlainKernels


@pytest.fixture(scope="module")
def kernels(device):
    from trunkline.workers.kernels.cuda import CudaKernels

    return CudaKernels(device)


def random(device, dtype, *shapes):
    rng = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=rng, device=device).to(dtype) for shape in shapes]


def assert_close(got, expected):
    assert ((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


@pytest.mark.parametrize("tokens", [1, 5, 16, 17, 64, 300])
@pytest.mark.parametrize(
    ("outputs", "inputs", "biased"),
    [(4096, 1024, False), (1152, 576, True), (12288, 1024, True), (4096, 4096, False)],
)
def test_linear_layers(kernels, device, dtype, tokens, outputs, inputs, biased):
    x, weight, bias = random(device, dtype, (tokens, inputs), (outputs, inputs), (outputs,))
    weight, bias = weight * inputs**-0.5, bias if biased else None
    expected = functional.linear(x.float(), weight.float(), bias.float() if biased else None)
    assert_close(kernels.linear(x, kernels.pack(weight), bias), expected)
    gate, up = expected.chunk(2, dim=1)
    assert_close(kernels.gated_linear(x, kernels.pack(weight), bias), functional.silu(gate) * up)
    by_gelu = functional.gelu(gate, approximate="tanh") * up
    assert_close(kernels.gated_linear(x, kernels.pack(weight), bias, "gelu"), by_gelu)


@pytest.mark.parametrize("tokens", [1, 128, 129])
@pytest.mark.parametrize("size", [576, 4096])
def test_norms(kernels, device, dtype, tokens, size):
    x, residual, weight = random(device, dtype, (tokens, size), (tokens, size), (size,))
    total = x.float() + residual.float()
    alone = functional.rms_norm(x.float(), (size,), weight.float(), 1e-5)
    assert_close(kernels.norm(x, weight, 1e-5), alone)
    normed, summed = kernels.add_norm(x, residual, weight, 1e-5)
    assert_close(summed, total)
    assert_close(normed, functional.rms_norm(total, (size,), weight.float(), 1e-5))


@pytest.mark.interpretable
@pytest.mark.parametrize("size", [48, 1100])
def test_portable_norms_and_gates(device, dtype, size):
    from trunkline.workers.kernels.cuda import CudaKernels

    kernels, plain = CudaKernels(device, portable=True), PlainKernels()
    wide, residual, weight = random(device, dtype, (3, 2 * size), (3, size), (size,))
    for activation in ("silu", "gelu"):
        assert_close(kernels.gate(wide, activation), plain.gate(wide.float(), activation))
    x = wide[:, size:]
    assert_close(kernels.norm(x, weight, 0.1), plain.norm(x.float(), weight.float(), 0.1))
    expected = plain.add_norm(x.float(), residual.float(), weight.float(), 0.1)
    got = kernels.add_norm(x.contiguous(), residual, weight, 0.1)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.interpretable
@pytest.mark.parametrize(("size", "scaled"), [(48, False), (5376, True)])
def test_sandwich_norms(device, dtype, size, scaled):
    from trunkline.workers.kernels.sandwich import sandwich_norm

    x, stream = random(device, dtype, (3, size), (3, size))
    ending, scale, beginning = random(device, torch.float32, (size,), (1,), (size,))
    weights = ending, scale if scaled else None, beginning, 0.1
    expected = PlainKernels().sandwich_norm(x.float(), stream.float(), *weights)
    got = sandwich_norm(x, stream, *weights, traits_of(device).pdl)
    for ours, plain in zip(got, expected, strict=True):
        assert_close(ours, plain)


@pytest.mark.interpretable
def test_a_soft_cap(device, dtype):
    from trunkline.workers.kernels.activations import soft_cap

    [logits] = random(device, dtype, (3, 2500))
    logits *= torch.tensor([[0.1], [30], [1000]], device=device)
    expected = 30 * torch.tanh(logits.float() / 30)
    assert_close(soft_cap(logits, 30), expected)
