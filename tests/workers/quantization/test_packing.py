"""What a GPU would hold, decoded here as `Packed` describes it, against the CPU's weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from bench.checkpoint import GPTQ, as_gptq
from shared.child import StartupError
from shared.settings.model import ModelSettings
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.quantized import describe
from tests.harness.reference import CPU, load, scheduled_logits, sequences
from tests.workers.models.test_loader import edit_weights
from tests.workers.quantization.test_formats import Q, write
from workers.kernels.packed import Rounded
from workers.kernels.plain import PlainKernels
from workers.models.loader import load_model
from workers.parallel.group import Group

DENSE = [
    "fp8 tensor",
    "fp8 blocks of powers of two",
    "int8 blocks dense",
    "awq dense",
    "gptq",
    "gptq act-order dense",
    "gptq v2 mixed",
    "gptq 8 bits by channel",
    "compressed int8 asymmetric",
    "compressed mixed",
    "compressed tied embedding",
    "compressed latent",
]


def decoded(weight):
    if weight.element == "uint4":
        units = weight.values.unflatten(1, (-1, 1, 8)).int()
        numbers = (units >> 4 * torch.arange(4)[:, None] & 15).flatten(1).float()
    else:
        numbers = weight.values.float()
    down, across = torch.arange(len(weight)) // weight.span, torch.arange(weight.inputs)
    cells = down[:, None], across // weight.group
    middle = 8 * (weight.element == "uint4")
    zeros = middle if weight.zeros is None else weight.zeros[cells]
    return (numbers - zeros) * weight.scales[cells]


class Decoding:
    """Packed kernels whose rounding loses nothing, and which count who did it."""

    def __init__(self):
        self.fused = self.alone = 0

    def check(self, weight):
        assert weight.group % 32 == weight.inputs % 32 == 0
        assert weight.values.is_contiguous() and weight.scales.is_contiguous()

    def rounds(self, weight, tokens, *, experts):
        return weight.activations is not None

    def linear(self, x, weight, bias, *, gated):
        if isinstance(x, Rounded):
            x, self.fused = x.values, self.fused + 1
        else:
            self.alone += self.rounds(weight, len(x), experts=False)
        if weight.order is not None:
            x = functional.pad(x, (0, 1))[:, weight.order]
        out = functional.linear(x, decoded(weight), bias)
        return PlainKernels().gate(out) if gated else out

    def add_norm(self, x, residual, weight, eps, reader):
        x.copy_(PlainKernels().add_norm(x, residual, weight, eps)[0])
        return Rounded(x.clone(), None, x.dtype)

    def gate(self, x, reader):
        return Rounded(PlainKernels().gate(x), None, x.dtype)


class Alone(Group):
    """One rank of several, which gives its own share of each result."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return x


def load_packed(folder, packed, group=None, **settings):
    kernels = PlainKernels()
    kernels.packed = packed
    return load_model(folder, ModelSettings(**settings), CPU, kernels, group or Group.single())


@torch.inference_mode()
def logits(model):
    """Through a stand-in for attention that keeps every feature in play."""

    def attend(layer, qkv):
        width = layer.heads * (layer.latent or layer.head_dim)
        mix = torch.randn(qkv.shape[1], width, generator=torch.Generator().manual_seed(0))
        return qkv @ mix / qkv.shape[1] ** 0.5

    return model.logits(model.forward(torch.arange(0, model.vocab_size, 25), attend))


@pytest.mark.parametrize("case", DENSE)
def test_every_rank_holds_its_share_of_a_format(tmp_path, case):
    folder = write(tmp_path / "model", tmp_path / "twin", case)
    for rank, size in [(0, 1), (1, 2), (2, 3)]:
        group = Alone(rank, size, CPU, ())
        ours = load_packed(folder, Decoding(), group, tp_size=size)
        twin = load(tmp_path / "twin", group, tp_size=size)
        torch.testing.assert_close(logits(ours), logits(twin), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["compressed w4afp8 dense", "compressed w4afp8 asymmetric"])
def test_4_bit_values_that_are_stored_in_bytes_take_4_bits(tmp_path, case):
    class FourBits(Decoding):
        def check(self, weight):
            assert weight.values.nbytes == len(weight) * weight.inputs // 2

    folder = write(tmp_path / "model", tmp_path / "twin", case)
    assert load_file(folder / "model.safetensors")[f"{Q}.weight"].dtype == torch.int8
    ours, twin = load_packed(folder, FourBits()), load(tmp_path / "twin")
    torch.testing.assert_close(logits(ours), logits(twin), atol=1e-4, rtol=0)


def test_conversion_is_alike_on_the_cpu_and_rounds_inside_norms_and_gates(tmp_path):
    folder, packed = tiny_checkpoint(tmp_path, tokenizer=None), Decoding()
    converted, plain = logits(load(folder, quantization="fp8")), logits(load(folder))
    assert 0.01 < (converted - plain).norm() / plain.norm() < 0.15
    ours = logits(load_packed(folder, packed, quantization="fp8"))
    torch.testing.assert_close(ours, converted, atol=1e-4, rtol=0)
    # Of two layers' eight products: each one after attention, and the first of all.
    assert (packed.fused, packed.alone) == (5, 3)


@pytest.mark.parametrize("case", ["awq dense", "compressed fp8 weights only"])
def test_a_weight_only_checkpoint_never_asks_for_rounding(tmp_path, case):
    folder, packed = write(tmp_path / "model", tmp_path / "twin", case), Decoding()
    model = load_packed(folder, packed)
    scheduled_logits(model, sequences(model.vocab_size))
    assert packed.fused == packed.alone == 0


def test_the_benchmarks_4_bit_checkpoint_stands_for_its_16_bit_one(tmp_path):
    folder, layer = tiny_checkpoint(tmp_path, tokenizer=None), "model.layers.1.mlp.down_proj"
    plain = logits(load(folder))
    edit_weights(folder, lambda each: each.update(as_gptq(layer, each.pop(f"{layer}.weight"))))
    describe(folder, GPTQ)
    assert 0.005 < (logits(load(folder)) - plain).norm() / plain.norm() < 0.1


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "compressed-tensors", "format": "dense"},
    ],
)
def test_weights_without_scales_are_converted_whatever_the_config_says(tmp_path, declared):
    folder = tiny_checkpoint(tmp_path, tokenizer=None)
    converted = logits(load(folder, quantization="fp8"))
    describe(folder, declared)
    scale = "model.layers.0.self_attn.kv_scale"
    edit_weights(folder, lambda tensors: tensors.update({scale: torch.tensor(0.5)}))
    model = load(folder, quantization="fp8")
    assert logits(model).equal(converted)
    assert model.attention_layers[0].kv_scales.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("case", "names"), [("awq dense", ["awq", "awq_marlin"]), ("fp8 tensor", ["fp8"])]
)
def test_the_flag_may_repeat_what_the_checkpoint_says(tmp_path, case, names):
    folder = write(tmp_path / "model", tmp_path / "twin", case)
    for asked in names:
        assert logits(load(folder, quantization=asked)).equal(logits(load(folder)))


@pytest.mark.parametrize(
    ("method", "asked", "message"),
    [
        (None, "awq", "--quantization is awq, but the checkpoint is not quantized"),
        (None, "w8a8_int8", "w8a8_int8, but the checkpoint is not quantized"),
        ("awq", "fp8", "--quantization is fp8, but the checkpoint is quantized with awq"),
        ("awq", "gptq_marlin", "gptq_marlin, but the checkpoint is quantized with awq"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused(tmp_path, method, asked, message):
    write(tmp_path / "model", tmp_path / "twin", "awq dense")
    with pytest.raises(StartupError, match=message):
        load(tmp_path / ("model" if method else "twin"), quantization=asked)


@pytest.mark.parametrize(
    ("case", "capability", "message"),
    [("fp8 tensor", (8, 6), "e4m3 .* 8.9, and this one has 8.6"), ("gptq", (7, 5), "uint4 .* 8.0")],
)
def test_a_gpu_without_the_instructions_is_refused(tmp_path, case, capability, message):
    pytest.importorskip("triton")
    from workers.kernels.quantized.linear import PackedCuda

    folder = write(tmp_path / "model", tmp_path / "twin", case)
    with pytest.raises(StartupError, match=f"self_attn.q_proj cannot be served: {message}"):
        load_packed(folder, PackedCuda(PlainKernels(), capability, 1))
