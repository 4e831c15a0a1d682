import json
from pathlib import Path

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import EngineSettings, ModelSettings, Settings
from trunkline.workers.build import build_rank
from trunkline.workers.parallel.group import Group


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=None))


@pytest.fixture(scope="module")
def limits(folder):
    def choose(context_length=None, **engine):
        model = ModelSettings(model_path=folder, context_length=context_length)
        settings = Settings(model=model, engine=EngineSettings(**engine))
        return build_rank(WorkerLaunch(settings, folder, 0, ""), Group.single()).limits

    return choose


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(limits):
    assert limits(max_total_tokens=4096).context_length == 4096
    with pytest.raises(StartupError, match=r"holds 4,096 tokens but --context-length is 8,192"):
        limits(context_length=8192, max_total_tokens=4096)


@pytest.mark.parametrize("unbounded", [-1, 131072])
def test_other_servers_ways_to_turn_chunking_off_give_the_largest_step(limits, unbounded):
    assert limits(chunked_prefill_size=unbounded).step_tokens == 32768


def test_the_default_step_holds_a_token_for_every_row(limits):
    assert limits(max_running_requests=1000).step_tokens == 1000


def test_a_cache_sized_in_bytes_holds_what_they_come_to(limits, folder):
    config = json.loads(Path(folder, "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    page_bytes = 16 * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head * 4
    assert limits(kv_cache_memory_bytes=100 * page_bytes + 5).pages == 100
    assert limits(kv_cache_memory_bytes=9000 * page_bytes).pages == 9000  # beyond the CPU's default
    with pytest.raises(StartupError, match="lower it or raise --kv-cache-memory-bytes"):
        limits(context_length=8192, kv_cache_memory_bytes=100 * page_bytes)
    with pytest.raises(StartupError, match="--kv-cache-memory-bytes is 20, which holds no request"):
        limits(kv_cache_memory_bytes=20)
