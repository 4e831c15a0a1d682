"""Products with quantized weights, against the weights dequantized in float32."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from trunkline.workers.device.traits import Traits
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.weights.quantization.packing import Shard, empty_weight
from trunkline.workers.weights.quantization.weight import StoredWeight

# element, block, has zero points, activations
SCHEMES = {
    "fp8 channel": ("e4m3", (1, None), False, "e4m3"),
    "fp8 blocks": ("e4m3", (128, 128), False, "e4m3"),
    "fp8 weights only": ("e4m3", (1, None), False, None),
    "int8": ("int8", (1, None), False, "int8"),
    "int8 blocks": ("int8", (128, 128), False, "int8"),
    "uint8 groups": ("uint8", (1, 64), True, None),
    "uint4 groups": ("uint4", (1, 128), True, None),
    "uint4 act-order": ("uint4", (1, 32), True, None),
    "mxfp4": ("e2m1", (1, 32), False, None),
    "nvfp4": ("nvfp4", (1, 16), False, None),
}
ROUNDING = {"int8": 0.03, "e4m3": 0.05}


@pytest.fixture(scope="module")
def kernels(device):
    if device.type == "cuda":
        from trunkline.workers.kernels.cuda import CudaKernels

        return CudaKernels(device).quant
    from trunkline.workers.kernels.quantized.linear import CudaQuantKernels

    return CudaQuantKernels(PlainKernels(), Traits(capability=(9, 0)))


def random_weight(scheme, outputs, inputs, device):
    """Every code is equally likely, and neighbouring scales are far apart."""
    element, block, has_zeros, activations = SCHEMES[scheme]
    rng, block = torch.Generator().manual_seed(0), (block[0], block[1] or inputs)
    grid = -(-outputs // block[0]), -(-inputs // block[1])
    width = inputs // 2 if element in ("uint4", "e2m1", "nvfp4") else inputs
    values = torch.randint(256, (outputs, width), generator=rng, dtype=torch.uint8)
    spread = {"e4m3": 100, "uint4": 6, "e2m1": 3}.get(element, 90)
    scales = (0.3 + torch.rand(grid, generator=rng)) / (spread * inputs**0.5)
    if element == "e4m3":
        values = values.masked_fill(values & 127 == 127, 0).view(torch.float8_e4m3fn)  # no NaN
    elif element == "int8":
        values = values.view(torch.int8)
    elif element == "e2m1":
        scales = (scales.log2() + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    elif element == "nvfp4":  # the first rows' scales are about the least that E4M3 has
        scales = (448 * torch.rand(grid, generator=rng) ** 4).to(torch.float8_e4m3fn)
        scales.view(torch.uint8)[:4] &= 15
    factor = torch.tensor(0.002 / inputs**0.5, device=device)
    zeros = torch.randint(16 if element == "uint4" else 256, grid, generator=rng, dtype=torch.uint8)
    blocks = torch.randperm(inputs, generator=rng) // block[1]
    return StoredWeight(
        element,
        lambda: values.to(device),
        block,
        lambda: scales.view(torch.uint8).to(device).view(scales.dtype),
        (lambda: zeros.to(device)) if has_zeros else None,
        blocks if "act-order" in scheme else None,
        activations,
        (lambda: factor) if element == "nvfp4" else None,
    )


def both_forms(weight, rows, columns, dtype):
    plain = torch.empty(len(rows), len(columns), device=weight.values().device)
    weight.dequantize(rows, columns, plain)
    shard = Shard(weight, rows, columns)
    held = empty_weight([shard], None, dtype, plain.device)
    shard.write(held, 0)
    return held, plain


def random(device, dtype, *shapes):
    rng = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=rng, device=device).to(dtype) for shape in shapes]


def error(got, expected):
    return float(((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def dequantized(x):
    group = -(-x.values.shape[1] // x.scales.shape[1])
    group = 1 << (group - 1).bit_length()
    scales = x.scales.repeat_interleave(group, 1)[:, : x.values.shape[1]]
    return x.values.float() * scales


def check(kernels, quantized, plain, tokens, dtype, *, gated):
    """Quantized inputs are given to the reference too, so that their error hides no other."""
    from trunkline.workers.kernels.quantized.activations import quantize_rows

    x, bias = random(plain.device, dtype, (tokens, plain.shape[1]), (len(plain),))
    seen, kept = x.float(), x.clone()
    if kernels.quantizes_input(quantized, tokens, experts=False):
        seen = dequantized(quantize_rows(x, quantized.activations, quantized.group))
    expected = functional.linear(seen, plain, bias.float() if gated else None)
    expected = PlainKernels().gate(expected) if gated else expected
    got = kernels.linear(x, quantized, bias if gated else None, gated=gated)
    assert got.dtype == dtype and got.is_contiguous() and x.equal(kept)
    assert error(got, expected) < 0.015


@pytest.mark.interpretable
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_share_that_ends_inside_every_tile(kernels, device, dtype, scheme):
    weight = random_weight(scheme, 24, 384, device)
    quantized, plain = both_forms(weight, range(2, 22), range(128, 288), dtype)
    check(kernels, quantized, plain, 1, dtype, gated=True)
    check(kernels, quantized, plain, 3, dtype, gated=True)


@pytest.mark.interpretable
@pytest.mark.parametrize("scheme", ["fp8 blocks", "int8", "uint4 groups", "nvfp4"])
def test_inputs_split_among_programs(kernels, device, dtype, scheme):
    weight = random_weight(scheme, 40, 1152, device)
    quantized, plain = both_forms(weight, range(40), range(1152), dtype)
    check(kernels, quantized, plain, 7, dtype, gated=True)


@pytest.mark.interpretable
@pytest.mark.parametrize("columns", [range(64), range(16, 64), range(8, 40)], ids=str)
def test_nvfp4_has_each_weight_whatever_its_scale(kernels, device, dtype, columns):
    from trunkline.workers.kernels.quantized.product import expand

    weight = replace(random_weight("nvfp4", 8, 64, device), factor=lambda: torch.tensor(0.75))
    quantized, plain = both_forms(weight, range(8), columns, dtype)
    got = expand(quantized, dtype)
    got = got if quantized.order is None else got[:, quantized.order >= 0]
    assert got.equal(plain.to(dtype))


@pytest.mark.parametrize("tokens", [(1, 16), (17, 64), (65, 150), (250, 300), (1001, 500)], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_steps_of_every_size(kernels, device, dtype, scheme, tokens):
    weight = random_weight(scheme, 1280, 1536, device)
    quantized, plain = both_forms(weight, range(1280), range(1536), dtype)
    for count, gated in zip(tokens, (False, True), strict=True):
        check(kernels, quantized, plain, count, dtype, gated=gated)


@pytest.mark.parametrize("scheme", ["fp8 channel", "fp8 blocks", "int8"])
def test_a_large_step_of_a_shape_that_no_library_takes(kernels, device, dtype, scheme):
    weight = random_weight(scheme, 200, 448, device)
    check(kernels, *both_forms(weight, range(200), range(448), dtype), 150, dtype, gated=False)


@pytest.mark.parametrize(("outputs", "inputs"), [(20, 160), (330, 4128), (9000, 672)])
@pytest.mark.parametrize("scheme", ["uint4 groups", "nvfp4"])
def test_many_tokens_where_tiles_are_cut_short_split_or_several_to_a_program(
    kernels, device, dtype, scheme, outputs, inputs
):
    weight = random_weight(scheme, outputs, inputs, device)
    quantized, plain = both_forms(weight, range(outputs), range(inputs), dtype)
    for gated in (False, True):
        check(kernels, quantized, plain, 500, dtype, gated=gated)


@pytest.mark.parametrize("scheme", ["fp8 channel", "uint4 groups", "mxfp4", "nvfp4"])
def test_float16(kernels, device, scheme):
    weight = random_weight(scheme, 256, 512, device)
    quantized, plain = both_forms(weight, range(256), range(512), torch.float16)
    for tokens in (1, 9, 200):
        check(kernels, quantized, plain, tokens, torch.float16, gated=False)


@pytest.mark.interpretable
@pytest.mark.parametrize("scheme", ["fp8 blocks", "int8"])
def test_norms_and_gates_quantize_what_they_make(kernels, device, dtype, scheme):
    reader, _ = both_forms(random_weight(scheme, 1, 320, device), range(1), range(320), dtype)
    x, residual, weight, wide = random(device, dtype, (3, 320), (3, 320), (320,), (3, 640))
    x[2] = residual[2] = 0  # as the tokens that pad a step may be
    total = x.float() + residual.float()
    norm = functional.rms_norm(total, (320,), weight.float(), 1e-5)
    got = dequantized(kernels.add_norm(x, residual, weight, 1e-5, reader))
    assert error(residual[:2], total[:2]) < 0.01 and error(x[:2], norm[:2]) < 0.01
    # The interpreter's cast to E4M3 loses a carry now and then.
    tolerance = ROUNDING[reader.activations] * (2 if device.type == "cpu" else 1)
    assert error(got[:2], norm[:2]) < tolerance and not got[2].any()
    gate = PlainKernels().gate(wide.float())
    assert error(dequantized(kernels.gate(wide, reader)), gate) < tolerance


def test_only_a_checkpoint_that_asks_for_it_has_its_inputs_quantized(kernels, device, dtype):
    weight = random_weight("int8", 32, 64, device)
    quantized, _ = both_forms(weight, range(32), range(64), dtype)
    assert kernels.quantizes_input(quantized, 300, experts=False)
    assert not kernels.quantizes_input(replace(quantized, activations=None), 300, experts=False)
