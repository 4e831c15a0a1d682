"""Recurrent state in a real engine, with each feature and with all, against transformers."""

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import blurred_copy
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference, prompt_logprobs
from tests.harness.hybrid_cases import conversations
from tests.harness.reference import load
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.workers.parallel.group import Group
from trunkline.workers.sizing import Memory, size_worker

CROWDED = dict(max_total_tokens=272, chunked_prefill_size=23, max_running_requests=4)
SHAPE = dict(
    num_hidden_layers=2, linear_value_head_dim=16, head_dim=64, max_position_embeddings=1024
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    folder = tmp_path_factory.mktemp("models") / "served"
    return tiny_checkpoint(folder, "qwen3_5", tokenizer=tokenizer, **SHAPE)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder, 1e-3)


@pytest.mark.parametrize(
    ("drafts", "overlap"), [(None, False), (None, True), ("NGRAM", False), ("STANDALONE", True)]
)
def test_hits_drafts_preemption_and_tiers_change_no_answer(
    folder, reference, tmp_path, drafts, overlap
):
    settings = dict(CROWDED, speculative_algorithm=drafts, speculative_num_steps=7)
    if drafts == "STANDALONE":
        settings["speculative_draft_model_path"] = str(blurred_copy(folder, tmp_path / "draft"))
    if overlap:
        settings |= dict(enable_hierarchical_cache=True, hicache_ratio=6)
    with open_engine(folder, overlap=overlap, **settings) as engine:
        assert (
            conversations(engine, reference, f"{drafts} {overlap}", repetitive=drafts == "NGRAM")
            > 0
        )
        load = engine.load()
    assert load.preemptions > 0
    assert (load.host_hit_pages > 0) == overlap
    assert (0 < load.accepted_drafts < load.drafted_tokens) == bool(drafts)


def test_a_new_worker_finds_a_snapshot_on_disk(folder, reference, tmp_path):
    system = reference.prompt(203, "system")
    settings = dict(enable_hierarchical_cache=True, hicache_storage_dir=str(tmp_path))
    settings |= dict(max_total_tokens=1024, hicache_storage_timeout=60)
    for question, cached in ((1, 0), (2, len(system))):
        prompt = system + reference.prompt(30, question)
        with open_engine(folder, **settings) as engine:
            [answer] = generate(engine, [job(prompt, boundaries=(203, 230), logprobs=2)])
        reference.assert_greedy(prompt, answer)
        assert answer.cached_tokens == cached


def test_choices_compute_their_prompt_once(folder, reference):
    prompt = reference.prompt(150, "choices")
    with open_engine(folder) as engine:
        answers = generate(engine, [job(prompt, logprobs=1) for _ in range(4)])
        prompt_logprobs(engine, reference)
    assert [answer.cached_tokens for answer in answers] == [0, 149, 149, 149]
    for answer in answers:
        reference.assert_greedy(prompt, answer)


def test_a_hybrid_may_draft_for_a_model_with_windows(folder, tmp_path):
    served = tiny_checkpoint(tmp_path, "mistral", tokenizer=folder, max_position_embeddings=1024)
    drafting = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))
    with open_engine(served, **drafting) as engine:
        assert conversations(engine, Reference(served, 1e-3), 0, turns=4) > 0


def test_memory_that_is_too_small_for_a_state_holds_no_tokens(folder):
    memory = Memory(gpu=False, total=10**5, free=10**5, weights=0)
    sizes = size_worker(Settings(), load(folder), None, memory, Group.single())
    assert (sizes.tokens, sizes.limits.context_length) == (0, 0)


def test_more_drafts_than_the_state_can_take_back_are_refused(folder):
    settings = dict(speculative_algorithm="NGRAM", speculative_num_steps=8)
    with pytest.raises(StartupError, match="steps is at most 7"), open_engine(folder, **settings):
        pass
