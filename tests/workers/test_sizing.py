import pytest

from shared.child import StartupError
from shared.launch import WorkerLaunch
from shared.settings import EngineSettings, ModelSettings, Settings
from tests.harness.checkpoints import tiny_checkpoint
from workers.build import build_rank
from workers.parallel.group import Group


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    folder = str(tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=None))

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
