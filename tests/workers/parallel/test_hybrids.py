"""Hybrids and other unusual layers across real ranks, mostly in counts that divide unevenly."""

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.ranks import run_ranks
from tests.workers.parallel import logits_rank
from tests.workers.parallel.test_experts import assert_all_match

PAIR = {
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "nemotron_h": {"use_bias": True},
    "granite4_h": {"mamba_proj_bias": True},  # its one group's norm spans both ranks
    "lfm2_moe": {"conv_bias": True, "hidden_size": 80},
}
# One rank has a whole group, and two divide the other's three heads.
THREE = {
    "qwen3_next": {"linear_num_key_heads": 2, "mlp_only_layers": [0, 1]},
    "nemotron_h": {"n_groups": 2, "hybrid_override_pattern": "M*"},
}


def run_models(folder, size, models, *ep_sizes):
    for name, config in models.items():
        tiny_checkpoint(folder / "models" / name, name, tokenizer=None, **config)
    return folder, run_ranks(logits_rank, size, folder, *ep_sizes)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return run_models(tmp_path_factory.mktemp("pair"), 2, PAIR, 1, 2)


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("name", PAIR)
def test_two_ranks_have_the_logits_of_transformers(pair, name, ep_size):
    assert_all_match(*pair, name, ep_size)


def test_two_ranks_divide_fused_reordered_and_shared_heads(tmp_path):
    models = {name: {} for name in ("phi3", "glm4", "gemma4")}
    models["minimax_m2"] = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    seen = run_models(tmp_path, 2, models, 1)
    for name in models:
        assert_all_match(*seen, name, 1)


def test_three_ranks_divide_two_groups(tmp_path):
    seen = run_models(tmp_path, 3, THREE, 1)
    for name in THREE:
        assert_all_match(*seen, name, 1)
