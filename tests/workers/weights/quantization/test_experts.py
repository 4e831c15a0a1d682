"""How a GPU's experts are sorted into stacks, and W4AFP8 on the CPU. tests/gpu multiplies them."""

import json

import pytest
import torch

from tests.harness.quantized import describe
from tests.harness.quantized_experts import Layer
from tests.harness.reference import CPU
from tests.workers.weights.quantization.test_formats import assert_logits, logits_of
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import feature_share


def summary(matrices):
    return [
        (
            each.role,
            each.members.tolist(),
            isinstance(each.weight, QuantWeight) and each.weight.element,
        )
        for each in matrices.stacks
    ]


def test_w4afp8_is_known_by_either_of_its_configs(tmp_path, monkeypatch):
    layer = Layer(tmp_path, monkeypatch, "w4afp8", 256, 128)
    assert "quantization_config" not in json.loads((layer.folder / "config.json").read_text())
    beside = logits_of(layer.folder)
    (layer.folder / "hf_quant_config.json").unlink()
    describe(layer.folder, {"quant_method": "w4afp8"})
    assert_logits([beside, logits_of(layer.folder)], layer.twin)


def test_shared_experts_in_another_format_get_a_stack_of_their_own(tmp_path, monkeypatch):
    quantized, _ = Layer(tmp_path, monkeypatch, "w4afp8", 128, 128).read(
        torch.bfloat16, CPU, 1, 2, 2
    )
    assert summary(quantized.gate_up) == [("gate_up", [0, 1], "uint4"), ("gate_up", [2], "e4m3")]
    assert summary(quantized.down) == [("down", [0, 1], "uint4"), ("down", [2], "e4m3")]


def test_an_ignored_matrix_leaves_the_others_quantized(tmp_path, monkeypatch):
    layer = Layer(tmp_path, monkeypatch, "int8", 64, 32, ignored=r".*experts\.1\.up_proj")
    quantized, plain = layer.read(torch.float32, CPU)
    assert summary(quantized.gate_up) == [
        ("gate", [0, 1, 2, 3, 4], "int8"),
        ("up", [0, 2, 3, 4], "int8"),
        ("up", [1], False),
    ]
    assert quantized.gate_up.stacks[2].weight.equal(plain.gate_up[1, 32:])


@pytest.mark.parametrize("rank", [0, 1])
def test_experts_with_their_own_act_orders_share_a_stack(tmp_path, monkeypatch, rank):
    layer = Layer(tmp_path, monkeypatch, "act-order", 64, 256)
    [stack] = layer.read(torch.float16, CPU, rank, 2)[0].down.stacks
    orders = stack.weight.order.tolist()
    assert len({*map(tuple, orders)}) == 5
    assert all(sorted(k for k in order if k >= 0) == [*range(128)] for order in orders)


def test_gpt_oss_is_divided_without_padding():
    assert {len(feature_share(2880, rank, 8)) for rank in range(8)} == {352, 384}


def test_a_gpu_without_fp8_refuses_fp8_experts_by_name(tmp_path, monkeypatch):
    class Ampere:
        def check(self, weight):
            if weight.element == "e4m3":
                raise ValueError("it has no FP8")

    layer = Layer(tmp_path, monkeypatch, "fp8 blocks", 128, 128, ignored=".*self_attn")
    kernels = PlainKernels()
    kernels.quant = Ampere()
    with pytest.raises(StartupError, match=r"experts of model\.layers\.0\.mlp\.gate .* no FP8"):
        load_model(layer.folder, ModelSettings(), CPU, kernels, Group.single())
