"""Models through transformers' code, in CUDA graphs, against transformers in float32."""

import pytest

from bench.shrunk import write_shrunk
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import open_engine
from tests.harness.engine_cases import Reference, mixed_batch

SETTINGS = dict(max_total_tokens=8192, max_running_requests=32, chunked_prefill_size=100)
ROUNDING = 0.2  # of a bfloat16 logit, after a few layers


def assert_matches(folder, device):
    with open_engine(folder, str(device), model_impl="transformers", **SETTINGS) as engine:
        mixed_batch(engine, Reference(folder, ROUNDING, attn_implementation="eager"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fused_attention_and_experts(family, device, tmp_path):
    shape = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=1024)
    assert_matches(tiny_checkpoint(tmp_path, family, tokenizer=None, **shape), device)


@pytest.mark.parametrize("model_type", ["gpt2", "cohere2", "minicpm3"])
def test_a_models_own_code_around_our_attention(model_type, device, tmp_path):
    assert_matches(write_shrunk(model_type, tmp_path, num_hidden_layers=2), device)
