"""Layers with a sliding window free the pages that no query can reach."""

import numpy as np

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import job
from tests.harness.reference import load
from tests.harness.window_cases import LENGTH, two_long_requests_fit_where_one_would
from trunkline.shared.settings import EngineSettings, Settings
from trunkline.workers.parallel.group import Group
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler
from trunkline.workers.sizing import Memory, size_worker


def most_running(folder, layer_types):
    """How many long requests decode at once in 1 GB."""
    layers = dict(num_hidden_layers=len(layer_types), layer_types=layer_types, sliding_window=128)
    tiny_checkpoint(folder, "gpt_oss", tokenizer=None, max_position_embeddings=32_768, **layers)
    settings = Settings(engine=EngineSettings(max_total_tokens=10**9, chunked_prefill_size=2048))
    memory = Memory(gpu=False, total=10**9, free=10**9, weights=0)
    scheduler = Scheduler(size_worker(settings, load(folder), None, memory, Group.single()).limits)
    for key in range(25):
        prompt = np.full(LENGTH, key, np.int32)
        assert scheduler.add(Request(key, "gateway", key, job(prompt, 1000), prompt))
    while (plan := scheduler.schedule().plan).counts.max() > 1:
        scheduler.confirm(plan.sample_rows, np.zeros_like(plan.sample_rows))
    assert not scheduler.preemptions
    return len(plan.rows)


def test_gpt_oss_holds_nearly_twice_as_many_long_requests(tmp_path):
    full = most_running(tmp_path / "full", ["full_attention"] * 24)
    mixed = most_running(tmp_path / "mixed", ["sliding_attention", "full_attention"] * 12)
    assert full == 10**9 // (LENGTH * 24 * 2 * 2 * 16 * 4)
    assert mixed >= 1.8 * full


def test_long_requests_give_transformers_text_after_a_preemption_and_a_hit(tmp_path):
    heads = dict(num_attention_heads=1, num_key_value_heads=1)
    two_long_requests_fit_where_one_would(tmp_path, "cpu", 1e-3, length=2400, **heads)
