"""Images through the whole GPU path, against transformers in float32."""

import pytest
import torch

from tests.harness.engine import open_engine
from tests.harness.image_cases import Seeing, chunks_hits_and_a_preemption
from tests.harness.vision_checkpoints import VISION_FAMILIES, tiny_vision_checkpoint

SETTINGS = dict(dtype="float16", max_total_tokens=4096, max_running_requests=8)
ROUNDING = 0.2  # of a logit, after the tower and a few layers


def seeing_for(folder, family):
    return Seeing(tiny_vision_checkpoint(folder, family), family, ROUNDING)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_small_chunks_a_prefix_hit_and_a_preemption(device, tmp_path, family):
    seeing = seeing_for(tmp_path, family)
    step = 40 if family in ("gemma3", "gemma4_moe") else 13
    with open_engine(seeing.folder, str(device), chunked_prefill_size=step, **SETTINGS) as engine:
        chunks_hits_and_a_preemption(engine, seeing)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_only_a_step_with_image_tokens_leaves_the_graphs(device, tmp_path, family, monkeypatch):
    seeing, replays, replay = seeing_for(tmp_path, family), [], torch.cuda.CUDAGraph.replay
    with open_engine(seeing.folder, str(device), **SETTINGS) as engine:
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda own: replays.append(replay(own)))
        seeing.ask(engine, [seeing.compose(3, "a", 4)], 6)
    assert len(replays) == 5
