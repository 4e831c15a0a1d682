"""Each family's images through a real engine, against transformers."""

import json

import pytest

from tests.harness.engine import open_engine
from tests.harness.image_cases import chunks_hits_and_a_preemption
from tests.harness.ranks import run_ranks
from tests.harness.vision_checkpoints import VISION_FAMILIES
from tests.workers.features.images import seeing_rank

TWINS = {"smolvlm", "qwen3_vl_moe", "qwen3_5_moe"}  # whose images go the way of another family's


@pytest.mark.parametrize("family", sorted(VISION_FAMILIES.keys() - TWINS))
def test_small_chunks_a_prefix_hit_and_a_preemption(seeing, family):
    step = 40 if family in ("gemma3", "gemma4_moe") else 13
    sizes = dict(chunked_prefill_size=step, max_total_tokens=2048)
    with open_engine(seeing(family).folder, **sizes) as engine:
        chunks_hits_and_a_preemption(engine, seeing(family))


def test_a_window_that_the_context_never_fills_still_sees_both_ways(seeing):
    own = seeing("gemma4_moe")
    window = json.loads((own.folder / "config.json").read_text())["text_config"]["sliding_window"]
    prompt = own.compose(1, "aaa", 1)
    with open_engine(own.folder, context_length=window, max_total_tokens=256) as engine:
        own.ask(engine, [prompt], 1)


def test_two_ranks(seeing, tmp_path):
    cases = {family: seeing(family) for family in seeing_rank.FAMILIES}
    for family, own in cases.items():
        (tmp_path / family).symlink_to(own.folder)
    prompts = {family: own.compose(5, "a", 3, "bb", 4) for family, own in cases.items()}
    jobs = {family: prompt.job() for family, prompt in prompts.items()}
    seeing_rank.write_cases(tmp_path, jobs, {f: own.pixels for f, own in cases.items()})
    for family, answers in run_ranks(seeing_rank, 2, tmp_path)[0].items():
        for answer in answers:
            cases[family].check(prompts[family], answer)
