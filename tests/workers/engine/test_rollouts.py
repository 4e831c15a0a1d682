"""Bans, processed logprobs and routed experts."""

import math

import pytest

from tests.harness import rollout_cases as cases
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.wire import Refusal
from trunkline.shared.child import StartupError

ROUTING = dict(enable_return_routed_experts=True, chunked_prefill_size=32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    folder = tmp_path_factory.mktemp("sparse")
    return tiny_checkpoint(folder, "deepseek_v3", tokenizer=tokenizer, num_hidden_layers=3)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder, tolerance=1e-3)


@pytest.mark.parametrize(
    "case",
    [cases.routes_through_the_cache, cases.bans, cases.processed_logprobs, cases.ranked_prompt],
)
def test_matches_transformers(folder, reference, case):
    with open_engine(folder, **ROUTING) as engine:
        case(engine, reference)


def test_routes_survive_preemption(folder, reference):
    with open_engine(folder, max_total_tokens=128, **ROUTING) as engine:
        jobs = [cases.routed(reference.prompt(20, n), 40) for n in range(4)]
        cases.check_routed(engine, reference, jobs)
        assert engine.scheduler.preemptions > 0


def test_drafts_change_neither_routes_nor_bans(folder, reference):
    with open_engine(folder, speculative_algorithm="NGRAM", **ROUTING) as engine:
        few = cases.packed([3, 4, 5])
        jobs = [cases.routed(reference.prompt(n, n), 60, allowed_ids=few) for n in (5, 30)]
        cases.check_routed(engine, reference, jobs)
        load = engine.load()
        assert 0 < load.accepted_drafts < load.drafted_tokens
        cases.bans(engine, reference)
        assert engine.load().accepted_drafts > load.accepted_drafts


def test_routes_go_on_when_a_request_ends_among_its_drafts(folder, reference):
    itself = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))
    with open_engine(folder, **itself, **ROUTING) as engine:
        for length in range(8, 13):
            jobs = [cases.routed([1, 2, length], length), cases.routed([4, length], 20)]
            cases.check_routed(engine, reference, jobs)


def test_processed_logprobs_share_all_among_what_a_grammar_and_bans_leave(folder, reference):
    options = dict(temperature=2.0, logprobs=9, processed_logprobs=True, stop_token_ids=(2,))
    digits = Constraint(lark=("start: /[0-3]{20}/",))
    with open_engine(folder) as engine:
        (free,) = generate(engine, [job([7], 1, constraint=digits, **options)])
        first, *others = free.logprobs[0].top_ids[:4]
        (answer,) = generate(
            engine, [job([7], 8, constraint=digits, bad_words=((first,),), **options)]
        )
    for logprob in answer.logprobs:
        assert sorted(logprob.top_ids[:3]) == sorted(others)
        assert sum(map(math.exp, logprob.top_values[:3])) == pytest.approx(1, abs=1e-5)


def test_what_cannot_be_served_is_refused(folder, tmp_path):
    jobs = [cases.routed([7], 1), job([7], bad_words=((),)), job([7], bad_words=((1, 10**6),))]
    jobs += [job([7], **{name: cases.packed([-1])}) for name in ("allowed_ids", "scored_ids")]
    with open_engine(folder) as engine:
        assert {answer.end.reason for answer in generate(engine, jobs)} == {Refusal.INVALID}
    dense = tiny_checkpoint(tmp_path, tokenizer=None)
    with pytest.raises(StartupError, match="a model with experts"), open_engine(dense, **ROUTING):
        pass
