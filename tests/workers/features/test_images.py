"""Images through a real engine, against transformers."""

from functools import cache

import pytest

from tests.harness.engine import open_engine
from tests.harness.image_cases import Seeing, chunks_hits_and_a_preemption
from tests.harness.vision_checkpoints import VISION_FAMILIES, tiny_vision_checkpoint


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    def build(family):
        return Seeing(tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family), family)

    return cache(build)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_through_small_chunks_a_prefix_hit_and_a_preemption(seeing, family):
    step = 40 if family in ("gemma3", "gemma4_moe") else 13
    sizes = dict(chunked_prefill_size=step, max_total_tokens=2048)
    with open_engine(seeing(family).folder, **sizes) as engine:
        chunks_hits_and_a_preemption(engine, seeing(family))
