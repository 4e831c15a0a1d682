import numpy as np
import pytest

from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt.builder import Prompt
from trunkline.gateway.request import Options
from trunkline.gateway.sampling import SamplingDefaults, SeedSeries
from trunkline.gateway.structure.structure import AnswerPlan
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.wire import WorkerInfo
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.api import ApiSettings
from trunkline.shared.settings.server import ServerSettings
from trunkline.workers.sampling.sample import noise_keys

INFO = WorkerInfo(
    "", "", 100, context_length=50, page_size=16, total_pages=9, max_running_requests=1
)
MODEL = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.1, "min_p": None}


def resolve(config=MODEL, length=10, constraint=None, **options):
    prompt = Prompt(bytes(4 * length), AnswerPlan(constraint))
    defaults = SamplingDefaults(config, (2, 7, 100))
    return list(defaults.resolve(Options(**options), prompt, INFO, "prompt"))


def values(sampling):
    return sampling.temperature, sampling.top_p, sampling.top_k, sampling.repetition_penalty


def test_the_models_values_fill_only_what_a_request_omits():
    assert values(resolve()[0]) == (0.6, 0.95, 20, 1.1)
    assert values(resolve({})[0]) == (1, 1, 0, 1)
    assert values(resolve(temperature=0, top_p=1, top_k=-1, repetition_penalty=1)[0]) == (
        0,
        1,
        0,
        1,
    )
    assert resolve(top_k=2**62)[0].top_k == 0
    assert values(resolve(top_p=0)[0])[1:3] == (1, 1)


def test_every_choice_has_a_seed_of_its_own():
    seeds = [one.seed for seed in (-1, 0, 1, None, None) for one in resolve(seed=seed, n=4)]
    assert len(set(seeds)) == 20 and all(0 <= seed < 2**63 for seed in seeds)
    assert [one.seed for one in resolve(seed=-1, n=2)] == seeds[:2]


def test_no_two_choices_share_noise_at_any_positions():
    seeds = [one.seed for seed in (0, 1) for one in resolve(seed=seed, n=128)]
    keys = noise_keys(np.array(seeds, np.uint64)[:, None], np.arange(1024, dtype=np.int32))
    assert len(np.unique(keys)) == keys.size


def test_every_end_of_sequence_id_stops_unless_ignored():
    assert sorted(resolve(stop_token_ids=(5, 7))[0].stop_token_ids) == [2, 5, 7]
    assert resolve(stop_token_ids=(5,), ignore_eos=True)[0].stop_token_ids == (5,)
    [held] = resolve(ignore_eos=True, constraint=Constraint("{}"))
    assert sorted(held.stop_token_ids) == [2, 7] and held.min_tokens == held.max_tokens


def test_an_answer_fits_the_context():
    assert resolve()[0].max_tokens == resolve(max_tokens=40)[0].max_tokens == 40
    assert resolve(max_tokens=99, fit_context=True)[0].max_tokens == 40
    assert resolve({"max_new_tokens": 8})[0].max_tokens == 8
    for too_long in ({"max_tokens": 41}, {"length": 50}):
        with pytest.raises(ApiError, match="maximum context length is 50 tokens") as error:
            resolve(**too_long)
        assert error.value.code == "context_length_exceeded"


def test_gateways_share_one_series_of_seeds_and_their_replicas_do_not(tmp_path):
    def series(run, index=0, workers=("ipc://worker",), port=1):
        (folder := tmp_path / run).mkdir(exist_ok=True)
        settings = Settings(api=ApiSettings(seed=7), server=ServerSettings(port=port))
        return SeedSeries(GatewayLaunch(settings, "", index, workers, metrics_folder=str(folder)))

    alone = series("one")
    seeds = [alone() for _ in range(4)]
    assert [series("two", index, port=2)() for index in (0, 1, 1, 0)] == seeds  # restarts too
    replicas = [series(f"replica {port}", workers=(), port=port)() for port in (1, 2)]
    assert len({*seeds, *replicas}) == 6
