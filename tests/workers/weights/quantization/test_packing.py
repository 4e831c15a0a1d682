"""What a GPU would hold, decoded here as `QuantWeight` describes it, against the CPU's weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from bench.checkpoint import GPTQ, as_gptq
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.quantized import describe
from tests.harness.reference import BRIEF, CPU, load, scheduled_logits, sequences
from tests.workers.models.test_loader import edit_weights
from tests.workers.weights.quantization.test_formats import Q, write
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.device.traits import Traits
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kernels.quant_weight import QuantActivation
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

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
    "delta rule dense",
    "interleaved dense",
    "mamba dense",
    "nvfp4 dense",
    "compressed nvfp4 and fp8",
]


def decoded(weight):
    if weight.element in ("uint4", "nvfp4"):
        units = weight.values.unflatten(1, (-1, 1, 8)).int()
        numbers = (units >> 4 * torch.arange(4)[:, None] & 15).flatten(1).float()
    else:
        numbers = weight.values.float()
    down, across = torch.arange(len(weight)) // weight.span, torch.arange(weight.inputs)
    cells = down[:, None], across // weight.group
    if weight.element == "nvfp4":
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[numbers.long() & 7]
        scales = weight.scales.view(torch.float8_e4m3fn).float() * weight.factors[:, None]
        return sizes.copysign(7.5 - numbers) * scales[cells]
    middle = 8 * (weight.element == "uint4")
    zeros = middle if weight.zeros is None else weight.zeros[cells]
    return (numbers - zeros) * weight.scales[cells]


class Decoding:
    """Kernels whose quantized activations lose nothing, and which count who did it."""

    def __init__(self):
        self.fused = self.alone = 0

    def check(self, weight):
        assert weight.group == 16 if weight.element == "nvfp4" else weight.group % 32 == 0
        assert weight.inputs % 32 == 0
        assert weight.values.is_contiguous() and weight.scales.is_contiguous()

    def quantizes_input(self, weight, tokens, *, experts):
        return weight.activations is not None

    def linear(self, x, weight, bias, *, gated):
        if isinstance(x, QuantActivation):
            x, self.fused = x.values, self.fused + 1
        else:
            self.alone += self.quantizes_input(weight, len(x), experts=False)
        if weight.order is not None:
            x = functional.pad(x, (0, 1))[:, weight.order]
        out = functional.linear(x, decoded(weight), bias)
        return PlainKernels().gate(out) if gated else out

    def add_norm(self, x, residual, weight, eps, reader):
        x.copy_(PlainKernels().add_norm(x, residual, weight, eps)[0])
        return QuantActivation(x.clone(), None, x.dtype)

    def gate(self, x, reader):
        return QuantActivation(PlainKernels().gate(x), None, x.dtype)


class Alone(Group):
    """One rank of several, which gives its own share of each result."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return x


def load_quantized(folder, quant, group=None, **settings):
    kernels = PlainKernels()
    kernels.quant = quant
    return load_model(
        folder, ModelSettings(**settings), CPU, kernels, group or Group.single()
    ).model


@torch.inference_mode()
def logits(model):
    """Through a stand-in for attention that keeps every feature in play."""

    def mixed(x, width):
        mix = torch.randn(x.shape[1], width, generator=torch.Generator().manual_seed(0))
        return x @ mix / x.shape[1] ** 0.5

    def attend(layer, qkv, batch):
        return mixed(qkv, layer.heads * (layer.cache.latent or layer.cache.head_dim))

    attend.recur = lambda layer, x: mixed(x, layer.state.heads * layer.state.value_dim)
    tokens = torch.arange(0, model.vocab_size, 25)
    return model.logits(model.forward(ForwardBatch(*[tokens] * 4, attend)))


@pytest.mark.parametrize("case", DENSE)
def test_every_rank_holds_its_share_of_a_format(tmp_path, case):
    folder = write(tmp_path / "model", tmp_path / "twin", case)
    for rank, size in [(0, 1), (1, 2), (2, 3)]:
        group = Alone(rank, size, CPU, ())
        ours = load_quantized(folder, Decoding(), group, tp_size=size)
        twin = load(tmp_path / "twin", group, tp_size=size)
        torch.testing.assert_close(logits(ours), logits(twin), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["compressed w4afp8 dense", "compressed w4afp8 asymmetric"])
def test_4_bit_values_that_are_stored_in_bytes_take_4_bits(tmp_path, case):
    class FourBits(Decoding):
        def check(self, weight):
            assert weight.values.nbytes == len(weight) * weight.inputs // 2

    folder = write(tmp_path / "model", tmp_path / "twin", case)
    assert load_file(folder / "model.safetensors")[f"{Q}.weight"].dtype == torch.int8
    ours, twin = load_quantized(folder, FourBits()), load(tmp_path / "twin")
    torch.testing.assert_close(logits(ours), logits(twin), atol=1e-4, rtol=0)


def test_conversion_is_alike_on_the_cpu_and_quantizes_inside_norms_and_gates(tmp_path):
    folder, quant = tiny_checkpoint(tmp_path, tokenizer=None), Decoding()
    converted, plain = logits(load(folder, quantization="fp8")), logits(load(folder))
    assert 0.01 < (converted - plain).norm() / plain.norm() < 0.15
    ours = logits(load_quantized(folder, quant, quantization="fp8"))
    torch.testing.assert_close(ours, converted, atol=1e-4, rtol=0)
    # Of two layers' eight products: each one after attention, and the first of all.
    assert (quant.fused, quant.alone) == (5, 3)


@pytest.mark.parametrize("case", ["delta rule dense", "interleaved dense", "mamba dense"])
def test_a_hybrid_converts_alike_on_the_cpu(tmp_path, case):
    write(tmp_path / "model", twin := tmp_path / "twin", case)
    converted, plain = logits(load(twin, quantization="fp8")), logits(load(twin))
    assert 0.01 < (converted - plain).norm() / plain.norm() < 0.2
    ours = logits(load_quantized(twin, Decoding(), quantization="fp8"))
    torch.testing.assert_close(ours, converted, atol=1e-4, rtol=0)


def test_rows_that_move_in_whole_blocks_keep_a_scale_for_each(tmp_path):
    folder = write(tmp_path / "model", tmp_path / "twin", "interleaved dense")
    scan, attention = (layer.attention for layer in load_quantized(folder, Decoding())._layers)
    assert scan.project.runs[0].weight.span == attention.qkv.weight.span == 128


@pytest.mark.parametrize("q_rank", [None, 64, 32])
def test_a_norm_quantizes_for_latent_attention_s_first_product(tmp_path, q_rank):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", tokenizer=None, q_lora_rank=q_rank)
    for layer in load_quantized(folder, Decoding(), quantization="fp8")._layers:
        assert layer.attention_norm.reader is layer.attention.compress.input


@pytest.mark.parametrize("case", ["awq dense", "compressed fp8 weights only"])
def test_a_weight_only_checkpoint_never_quantizes_activations(tmp_path, case):
    folder, quant = write(tmp_path / "model", tmp_path / "twin", case), Decoding()
    model = load_quantized(folder, quant)
    scheduled_logits(model, sequences(model.vocab_size, BRIEF))
    assert quant.fused == quant.alone == 0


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
    from trunkline.workers.kernels.quantized.linear import CudaQuantKernels

    folder = write(tmp_path / "model", tmp_path / "twin", case)
    with pytest.raises(StartupError, match=f"self_attn.q_proj cannot be served: {message}"):
        load_quantized(folder, CudaQuantKernels(PlainKernels(), Traits(capability=capability)))
