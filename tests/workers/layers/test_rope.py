"""Every RoPE scaling, in both spellings of config.json, against transformers."""

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.reference import assert_matches_reference, load
from trunkline.shared.child import StartupError

ORIGINAL = {"original_max_position_embeddings": 128}
LONG = {"short_factor": [1 + i / 10 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
# With max_position_embeddings 512: the scaling, the default context length and the longest.
SCALINGS = {
    "default": ({}, 512, 512),
    "linear": ({"factor": 2.0}, 1024, 1024),
    "dynamic": ({"factor": 3.0}, 512, 1536),
    "llama3": ({"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, **ORIGINAL}, 512, 512),
    "yarn": ({"factor": 4.0, **ORIGINAL}, 512, 512),
    "yarn beyond the maximum": ({"factor": 4.0}, 2048, 2048),
    "yarn with no factor": ({"factor": None, **ORIGINAL}, 512, 512),
    "yarn with its own amplitude": ({"factor": 4.0, "attention_factor": 1.4, **ORIGINAL}, 512, 512),
    "yarn with mscale": ({"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7}, 2048, 2048),
    "yarn with its own ramp": (
        {"factor": 4.0, "beta_fast": 8, "beta_slow": 2, "truncate": False, **ORIGINAL},
        512,
        512,
    ),
    "longrope": (LONG | ORIGINAL, 128, 512),
}


def checkpoint(folder, name, spelling="rope_parameters"):
    kind, scaling = name.split()[0], SCALINGS[name][0]
    if spelling == "rope_scaling":
        config = {"rope_theta": 5000, "rope_scaling": {"type": kind, **scaling}}
    else:
        config = {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **scaling}}
    return tiny_checkpoint(folder, tokenizer=None, max_position_embeddings=512, **config)


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("name", SCALINGS)
def test_tables_match_transformers(tmp_path, name, spelling):
    checkpoint(tmp_path, name, spelling)
    _, default, longest = SCALINGS[name]
    for setting, length in [(None, default), (longest, longest)]:
        model = load(tmp_path, context_length=setting)
        assert model.context_length == length
        rotary = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
        cos, sin = rotary(torch.zeros(1), torch.arange(length)[None])
        expected = torch.cat([cos[0, :, :8], sin[0, :, :8]], dim=1)
        torch.testing.assert_close(model.attention_layers[0].rope, expected, atol=2e-4, rtol=0)
    with pytest.raises(StartupError, match=f"--context-length .* {longest:,}"):
        load(tmp_path, context_length=longest + 1)


@pytest.mark.parametrize("name", ["linear", "dynamic", "llama3", "yarn", "longrope"])
def test_logits_match_transformers(tmp_path, name):
    assert_matches_reference(checkpoint(tmp_path, name))
