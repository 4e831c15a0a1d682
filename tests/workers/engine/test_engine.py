import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import CASES, Reference
from trunkline.protocol.wire import Refusal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny_checkpoint(folder, tokenizer=None, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder, tolerance=1e-3)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(folder, reference, case, overlap):
    with open_engine(folder, overlap=overlap, chunked_prefill_size=100) as engine:
        case(engine, reference)


def test_seeded_answers_survive_neighbours_preemption_and_resuming(folder, reference):
    def sampled(n, **more):
        options = dict(temperature=1.0, top_p=0.9, frequency_penalty=0.5, prompt_logprobs=n == 3)
        return job(reference.prompt(20, n), 100, seed=n, **options, **more)

    with open_engine(folder) as engine:
        alone = [generate(engine, [sampled(n)])[0].tokens for n in range(4)]
        (resumed,) = generate(engine, [sampled(0, generated=alone[0][:40])])
    with open_engine(folder, max_total_tokens=192, chunked_prefill_size=16) as engine:
        crowded = generate(engine, [sampled(n) for n in range(4)])
        assert engine.scheduler.preemptions > 0
    assert [answer.tokens for answer in crowded] == alone
    assert len(crowded[3].prompt_logprobs) == 19
    assert resumed.tokens == alone[0][40:]


def test_an_abort_frees_its_pages_at_once_and_its_late_token_reaches_nobody(folder, reference):
    with open_engine(folder, max_running_requests=1) as engine:
        (expected,) = generate(engine, [job([5, 6], 4)])
        engine.submit("gone", 0, job(reference.prompt(50, 0), 100))
        engine.submit("gone", 1, job([1], 100))
        engine.step()
        engine.abort_all("gone")
        assert (engine.load().used_pages, engine.load().waiting) == (0, 0)
        assert generate(engine, [job([5, 6], 4)])[0].tokens == expected.tokens


@pytest.mark.parametrize(
    "bad",
    [
        job([]),
        job([-1]),
        job([10**6]),
        job([1], 0),
        job([1], 10**6),
        job([1], logit_bias={10**6: 1.0}),
        job([1], stop_token_ids=tuple(range(65))),
        job([1], seed=-1),
        job([1], top_p=float("nan")),
    ],
)
def test_a_job_that_cannot_run_is_refused_and_disturbs_nothing(folder, bad):
    with open_engine(folder) as engine:
        refused, good = generate(engine, [bad, job([1], 3)])
    assert refused.end.reason is Refusal.INVALID
    assert len(good.tokens) == 3


@pytest.mark.parametrize(
    "extreme",
    [
        dict(temperature=1e-40),
        dict(temperature=1e30),
        dict(temperature=1.0, top_k=2**62),
        dict(temperature=1.0, top_p=0.0),
        dict(temperature=1.0, min_p=1.0),
        dict(temperature=1e-5, repetition_penalty=1e-44),
    ],
    ids=str,
)
def test_extreme_sampling_values_still_draw(folder, extreme):
    with open_engine(folder) as engine:
        assert len(generate(engine, [job(list(range(30)), 4, **extreme)])[0].tokens) == 4
