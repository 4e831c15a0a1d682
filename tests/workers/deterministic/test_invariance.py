"""With --enable-deterministic-inference, nothing but the request decides an answer's bits."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.harness.adapters import Merged
from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.drafting import predicting_checkpoint
from tests.harness.engine import open_engine
from tests.harness.engine_cases import Reference
from tests.harness.image_cases import Seeing
from tests.harness.invariance import ON, bits, differing, seeded_jobs
from tests.harness.ranks import run_ranks
from tests.harness.vision_checkpoints import VISION_FAMILIES, tiny_vision_checkpoint
from tests.workers.deterministic import invariant_rank
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.deterministic.scoring import InvariantScoring

INDEXED = "deepseek_v32", "glm5"
# Windows and soft caps; latent attention and experts; the delta rule; Mamba-2.
USUAL = "gemma2", "deepseek_v3", "qwen3_5", "nemotron_h"
ALL = {"batches", "hits", "drafts", "preemptions", "failovers"}


def assert_right(folder, job, answer):
    reference, prompt = Reference(folder, 1e-3), np.frombuffer(job.tokens, np.int32).tolist()
    reference.assert_greedy(prompt, answer)
    reference.assert_logprobs(reference.logits(prompt)[:-1], prompt[1:], answer.prompt_logprobs)


@pytest.fixture(scope="module")
def sweeping(pytestconfig):
    return pytestconfig.getoption("sweep") > 1


def test_families(tmp_path, seeds, sweeping):
    for case, family in enumerate(sorted(FAMILIES.keys() - INDEXED) if sweeping else USUAL):
        folder = tiny_checkpoint(tmp_path / family, family, tokenizer=None)
        jobs = seeded_jobs(case)
        count, answers, seen = differing(folder, "cpu", seeds(2, case), jobs, **ON)
        assert (count, seen) == (0, ALL), family
        assert_right(folder, jobs[0], answers[0])


def test_without_the_flag_the_same_disturbances_change_bits(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizer=None)
    assert differing(folder, "cpu", range(1), seeded_jobs(0))[0] > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite4_h", dict(dtype="bfloat16")),
        ("llama", dict(dtype="float32", kv_cache_dtype="fp8_e4m3")),  # whose weights are packed
    ],
)
def test_sixteen_bits(tmp_path, seeds, family, settings):
    sizes = dict(dtype="bfloat16", intermediate_size=1100, vocab_size=515)
    folder = tiny_checkpoint(tmp_path, family, tokenizer=None, **sizes)
    assert differing(folder, "cpu", seeds(1), seeded_jobs(1), **settings, **ON)[0] == 0


def test_a_prediction_layers_drafts(tmp_path, seeds):
    folder = predicting_checkpoint(tmp_path, tokenizer=None)[0]
    jobs, drafts = seeded_jobs(2)[1:3], dict(speculative_algorithm="NEXTN")
    assert differing(folder, "cpu", seeds(1), jobs, drafts=drafts, **ON)[0] == 0


def test_adapters_beside_the_base_model(tmp_path, seeds):
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=None)
    adapter = Merged(Reference(folder, 0), tmp_path / "adapter", r".*_proj").adapter
    jobs = [
        replace(job, adapter=adapter if n % 2 else None) for n, job in enumerate(seeded_jobs(2))
    ]
    assert differing(folder, "cpu", seeds(2), jobs, enable_lora=True, **ON)[0] == 0


def test_images(tmp_path, seeds, sweeping):
    for family in VISION_FAMILIES if sweeping else ["gemma3"]:
        seeing = Seeing(tiny_vision_checkpoint(tmp_path / family, family), family)
        parts = (5, "a", 3, "bb", 2), (5, "a", 3, "ccc", 7), (18, "bb", 1)
        prompts = [seeing.compose(*each) for each in parts]
        jobs, options = (
            [each.job() for each in prompts],
            dict(pixels=seeing.pixels, chunks=(40, 60)),
        )
        count, answers, _ = differing(seeing.folder, "cpu", seeds(2), jobs, **options, **ON)
        assert count == 0, family
        seeing.check(prompts[0], answers[0])


def test_three_ranks(tmp_path):
    """With two, a sum has only one order."""
    heads = dict(num_attention_heads=6, num_key_value_heads=3, head_dim=16)
    folder = tiny_checkpoint(tmp_path, "qwen3_moe", tokenizer=None, **heads)
    alone, disturbed = run_ranks(invariant_rank, 3, folder)[0]
    assert [*map(bits, alone)] == [*map(bits, disturbed)]
    assert_right(folder, invariant_rank.JOBS[0], alone[0])


def test_ties_among_the_likeliest_go_by_id_however_many_are_asked_for():
    logits = torch.randint(6, (70, 3000), generator=torch.Generator().manual_seed(0)).float()
    logits[:, ::7] = -torch.inf
    logprobs = InvariantScoring().log_softmax(logits)
    torch.testing.assert_close(logprobs, logits.log_softmax(1))
    for count in (1, 20, 3000):
        expected = logits.argsort(descending=True, stable=True)[:, :count]
        assert InvariantScoring().top(logprobs, count)[1].equal(expected)


def test_what_cannot_be_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"deterministic-inference does not work with --ep-size"):
        ModelSettings(tp_size=2, enable_expert_parallel=True, **ON)
    for family, values, cause in [
        ("glm5", {}, "sparse attention"),
        ("llama", dict(model_impl="transformers"), "transformers"),
    ]:
        folder = tiny_checkpoint(tmp_path / family, family, tokenizer=None)
        refused = pytest.raises(StartupError, match=f"deterministic-inference.*{cause}")
        with refused, open_engine(folder, **values, **ON):
            pass
