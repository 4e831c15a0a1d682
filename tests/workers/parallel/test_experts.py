"""Every sparse family across real ranks: by features, by experts, and by both."""

import pytest
import torch

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.ranks import run_ranks
from tests.harness.reference import reference_logits, sequences
from tests.harness.sparse_checkpoints import SPARSE
from tests.workers.parallel import expert_rank
from trunkline.shared.child import StartupError
from trunkline.workers.parallel.shares import expert_share

PAIR = {name: {} for name in SPARSE} | {
    "mixtral": {"num_local_experts": 5, "intermediate_size": 48},  # uneven either way
    "deepseek_v2": {"q_lora_rank": None},
    "deepseek_v3": {"attention_bias": True},
    "minimax_m2": {"num_key_value_heads": 1},  # which both ranks hold, and its norm counts once
    "llama4": {"num_experts_per_tok": 2},
    "gemma4_moe": {},
}
FOUR = {"deepseek_v2": {}, "gpt_oss": {}}
# Collectives take most of the time, above all on busy cores.
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def run_models(folder, size, models, ep_sizes):
    """What each rank saw."""
    for name, config in models.items():
        tiny_checkpoint(folder / "models" / name, name, tokenizer=None, **ONE_LAYER, **config)
    return run_ranks(expert_rank, size, folder, *ep_sizes)


def assert_all_match(folder, ranks, name, ep_size):
    expected = reference_logits(folder / "models" / name, sequences(512))
    for seen in ranks:
        keys, positions, logits = seen[name, ep_size]
        torch.testing.assert_close(logits, expected[keys, positions], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def pair(folder):
    return run_models(folder, 2, PAIR, ep_sizes=[1, 2])


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("name", PAIR)
def test_two_ranks_have_the_logits_of_transformers(folder, pair, name, ep_size):
    assert_all_match(folder, pair, name, ep_size)


@pytest.mark.parametrize("name", PAIR)
def test_the_first_rank_has_every_tokens_routes_however_experts_are_divided(pair, name):
    by_features, by_experts = (pair[0][name, ep_size, "routes"] for ep_size in (1, 2))
    assert by_features.any() and torch.equal(by_features, by_experts)


def test_each_choice_arrives_at_one_rank_and_padding_at_none(pair):
    nowhere = [-1, -1, -1]
    expected_ids = [
        [[0, -1, 2], nowhere, [0, -1, -1], nowhere],
        [[-1, 1, -1], nowhere, [-1, 1, 2], nowhere],
    ]
    for rank, seen in enumerate(pair):
        (x, ids, weights), combined = seen["exchange"]
        assert x[::2].tolist() == [[1] * 3, [2] * 3]
        assert ids.tolist() == expected_ids[rank]
        assert weights.tolist() == [[0.25, 0.5, 1]] * 4
        assert combined[0].tolist() == [(rank + 1) * 3] * 3


def test_two_ep_groups_of_two_count_shared_experts_and_biases_once(tmp_path):
    ranks = run_models(tmp_path, 4, FOUR, ep_sizes=[2])
    for name in FOUR:
        assert_all_match(tmp_path, ranks, name, 2)


def test_more_teams_than_experts_are_refused():
    with pytest.raises(StartupError, match="--ep-size 8 is more than the model's 4 experts"):
        expert_share(4, 0, 8, 8)
