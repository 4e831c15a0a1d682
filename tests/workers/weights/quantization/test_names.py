"""A config may list layers as a vision-language model or Nemotron-H spells them, or as we do."""

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.quantized import describe
from tests.harness.weights import load_as_on_a_gpu, tensors_in


def by_name(layer):
    group = dict(targets=[layer], weights=dict(num_bits=8, type="int", strategy="channel"))
    return dict(
        quant_method="compressed-tensors", format="int-quantized", config_groups={"": group}
    )


def as_pattern(layer):
    return layer.replace(".", r"\.")


CONFIGS = {
    "target": by_name,
    "target pattern": lambda layer: by_name(f"re:{as_pattern(layer)}$"),
    "left plain": lambda layer: dict(quant_method="fp8", modules_to_not_convert=[layer]),
    "gptq exclusion": lambda layer: dict(
        quant_method="gptq", bits=4, dynamic={f"-:{as_pattern(layer)}": {}}
    ),
    "gptq override": lambda layer: dict(
        quant_method="gptq", bits=4, dynamic={f"+:{as_pattern(layer)}": {"bits": 8}}
    ),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_each_spelling_names_the_same_layer(tmp_path, config):
    tiny_checkpoint(tmp_path, "qwen3_5", tokenizer=None)

    def types(start):
        describe(tmp_path, config(f"{start}.layers.0.linear_attn.out_proj"))
        model = load_as_on_a_gpu(tmp_path, load_format="dummy").model
        return [tensor.dtype for tensor in tensors_in(model)]

    expected = types("model")
    assert expected != types("other")
    for start in ("model.language_model", "language_model.model", "backbone"):
        assert types(start) == expected
