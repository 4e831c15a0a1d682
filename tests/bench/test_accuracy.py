"""The accuracy benchmark keeps every kind of layer, and compares logits at the right positions."""

import pytest
import torch

from bench import accuracy
from tests.harness.checkpoints import tiny_checkpoint

LAYERS = dict(hybrid_override_pattern="MEMEMEM*E", n_routed_experts=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "nemotron_h", tokenizer=None, **LAYERS)


def test_a_cut_config_has_every_kind_of_layer(folder):
    config = accuracy.cut_config(folder)
    assert (config.hybrid_override_pattern, config.n_routed_experts) == ("MEM*", 32)


def test_a_cut_config_keeps_heads_by_layer_and_layers_that_share_kv(tmp_path):
    kinds = (["sliding_attention"] * 2 + ["full_attention"]) * 3
    layers = dict(layer_types=kinds, num_hidden_layers=9, num_kv_shared_layers=3)
    config = accuracy.cut_config(tiny_checkpoint(tmp_path, "gemma4", tokenizer=None, **layers))
    assert [config.per_layer_config[index].head_dim for index in range(4)] == [32, 64, 32, 64]
    assert config.kv_sharing_modes == ["store", "store", "reuse", "reuse"]


def test_both_are_off_by_rounding_alone(folder):
    for figures in accuracy.compare(folder, torch.device("cpu")).values():
        assert 1e-3 < figures["prompt"] < 0.03 and 1e-3 < figures["decode"] < 0.03
        assert figures["worst_same_experts"] < figures["worst"]
        assert 0 < figures["rerouted"] < accuracy.PROMPT / 2
