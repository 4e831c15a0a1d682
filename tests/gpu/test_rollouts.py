"""Bans, processed logprobs and routed experts on the GPU, with graphs."""

import pytest

from tests.harness import rollout_cases as cases
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import open_engine
from tests.harness.engine_cases import Reference
from tests.harness.tokenizer import write_byte_tokenizer

SHAPE = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=1024)
SETTINGS = dict(max_total_tokens=8192, max_running_requests=32, chunked_prefill_size=32)
ROUNDING = 0.2  # of a bfloat16 logit


@pytest.fixture(scope="module")
def folder(device, tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    folder = tmp_path_factory.mktemp("model")
    return tiny_checkpoint(folder, "qwen3_moe", tokenizer=tokenizer, **SHAPE)


@pytest.fixture(scope="module")
def engine(folder, device):
    with open_engine(folder, str(device), enable_return_routed_experts=True, **SETTINGS) as engine:
        yield engine


@pytest.mark.parametrize(
    "case",
    [cases.routes_through_the_cache, cases.bans, cases.processed_logprobs, cases.ranked_prompt],
)
def test_matches_transformers(engine, folder, case):
    case(engine, Reference(folder, ROUNDING))
