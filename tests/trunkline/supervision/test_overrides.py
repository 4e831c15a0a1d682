import json

import pytest

from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.supervision.overrides import read_config
from trunkline.workers.models.loader import ModelConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SIZES = dict(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=6, num_attention_heads=8
)
SLIDING = {"rope_type": "default", "rope_theta": 5}


@pytest.fixture
def family(tmp_path):
    def parse(architecture, rope, overrides):
        text = SIZES | {"rope_parameters": rope}
        whole = {"architectures": [architecture], "text_config": text}
        (tmp_path / "config.json").write_text(json.dumps(whole))
        config = read_config(tmp_path, overrides)
        return ModelConfig.parse(config, tmp_path, None, ModelSettings()).family

    return parse


def test_the_base_and_the_scaling_are_overridden_apart(tmp_path):
    stored = {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 7}}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert read_config(tmp_path, {"rope_scaling": YARN}) == {"rope_scaling": YARN, "rope_theta": 7}
    assert read_config(tmp_path, {"rope_theta": 9}) == {
        "rope_parameters": {"rope_type": "linear", "factor": 2},
        "rope_theta": 9,
    }


@pytest.mark.parametrize("scaling", [YARN, None])
def test_a_scaling_keeps_the_fields_that_describe_the_model(tmp_path, scaling):
    lasting = {"partial_rotary_factor": 0.5, "mrope_section": [1, 2, 3], "mrope_interleaved": True}
    stored = {"rope_parameters": {"rope_type": "linear", "factor": 2} | lasting}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert read_config(tmp_path, {"rope_scaling": scaling}) == {
        "rope_scaling": lasting | (scaling or {"rope_type": "default"})
    }


def test_a_scaling_keeps_ministrals_temperature(family):
    stored = YARN | {"llama_4_scaling_beta": 0.25, "rope_theta": 7}
    overrides = None, {"rope_scaling": {"rope_type": "yarn", "factor": 8.0}}
    before, after = (family("Mistral3ForConditionalGeneration", stored, each) for each in overrides)
    assert after.temperature() == before.temperature() is not None
    assert (after.rope.factor, after.rope.rope_theta) == (8, 7)


@pytest.mark.parametrize(
    ("overrides", "theta", "factor"),
    [
        ({"rope_theta": 9}, 9, 2),
        ({"rope_scaling": YARN}, 7, 4),
        ({"rope_parameters": YARN | {"rope_theta": 9}}, 9, 4),
        ({"rope_parameters": {"full_attention": YARN | {"rope_theta": 9}}}, 9, 4),
    ],
)
def test_gemmas_overrides_are_for_its_layers_with_no_window(family, overrides, theta, factor):
    full = {"rope_type": "linear", "factor": 2, "rope_theta": 7}
    stored = {"full_attention": full, "sliding_attention": SLIDING}
    gemma = family("Gemma3ForConditionalGeneration", stored, overrides)
    assert (gemma.rope.rope_theta, gemma.rope.factor) == (theta, factor)
    assert gemma.layer_rope(8, slides=True).rope_theta == 5


def test_proportional_rope_takes_a_base_and_no_other_scaling(family):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 7}
    gemma = "Gemma4ForConditionalGeneration", {"full_attention": full, "sliding_attention": SLIDING}
    assert family(*gemma, {"rope_theta": 9}).rope.rope_theta == 9
    with pytest.raises(StartupError, match=r"proportional.*--rope-scaling"):
        family(*gemma, {"rope_scaling": YARN})


def test_a_rope_that_is_repeated_outside_the_text_config_hides_no_override(tmp_path):
    rope = {"rope_theta": 7, "rope_scaling": {"rope_type": "linear", "factor": 2}}
    (tmp_path / "config.json").write_text(json.dumps(rope | {"text_config": rope}))
    assert read_config(tmp_path, {"text_config": {"rope_scaling": YARN}}) == {
        "text_config": {"rope_theta": 7, "rope_scaling": YARN}
    }
