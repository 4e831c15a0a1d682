"""Whatever drafts, the answer is the one without speculation."""

import json
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import (
    acceptance,
    assert_guesses,
    blurred_copy,
    keep_hoping,
    looping_jobs,
    predicting_checkpoint,
)
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference, logits_processors, prompt_logprobs
from tests.harness.heads import LAYER_IDS, LAYOUTS
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.protocol.constraints import Budget, Constraint
from trunkline.protocol.wire import Finish
from trunkline.shared.child import StartupError
from trunkline.workers.engine.engine import Engine
from trunkline.workers.runner.plain import PlainRunner
from trunkline.workers.sampling import masks
from trunkline.workers.sampling.sampler import PendingTokens


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models")
    return predicting_checkpoint(folder, tokenizer=tokenizer, max_position_embeddings=1024)[0]


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder, tolerance=1e-3)


@pytest.fixture(scope="module")
def blurred(folder):
    draft = blurred_copy(folder, folder.with_name("draft"))
    return dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))


@pytest.fixture(params=["NGRAM", "STANDALONE", "NEXTN", "EAGLE3"])
def drafting(request, folder, blurred, monkeypatch):
    keep_hoping(monkeypatch)
    if request.param == "EAGLE3":
        head = replace(LAYOUTS["EAGLE-3"], config={LAYER_IDS: [0, 1]}, reads=(0, 1))
        return head.write(folder.with_name("head"), folder)
    return blurred if request.param == "STANDALONE" else dict(speculative_algorithm=request.param)


def itself(folder):
    return dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))


def constraint(format_):
    return Constraint(json.dumps({"type": "structural_tag", "format": format_}))


@pytest.fixture(scope="module")
def varied(folder, reference):
    """Jobs of every kind, and their answers without speculation."""
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|end|>")
    digits = {"type": "regex", "pattern": "([01]{2},){6,12}"}
    pairs = '(/[01]+/ "," | /[23]/ /[01]+/ ";"){6,12}'
    thought = {"type": "any_text", "max_tokens": 11}
    thinking = {"type": "tag", "begin": "<", "content": thought, "end": ">"}
    few = dict.fromkeys((3, 4, 5), 20.0)
    hot = dict(temperature=3.0, stop_token_ids=(end,))
    options = [
        dict(logit_bias=few, logprobs=2),
        dict(logit_bias=few, frequency_penalty=0.3, repetition_penalty=1.02),
        dict(temperature=3.0, presence_penalty=1.0, frequency_penalty=1.0, top_k=30),
        dict(temperature=3.0, stop_token_ids=tuple(range(40)), min_tokens=21),
        dict(temperature=3.0, top_p=0.9, prompt_logprobs=True),
        dict(constraint=constraint(digits), **hot),
        dict(constraint=constraint(digits), frequency_penalty=0.5, logprobs=0, **hot),
        *[
            dict(
                constraint=each,
                logit_bias=bias,
                **hot,
            )
            for bias in ({}, {70: 50.0})
            for each in (
                constraint({"type": "sequence", "elements": [thinking, digits]}),
                Constraint(lark=(f"start: /<[^>]*>/ {pairs}",), budget=Budget(11, "<", ">")),
            )
        ],
        dict(constraint=Constraint(constraint(digits).grammar, lark=(f"start: {pairs}",)), **hot),
    ]
    shared = reference.prompt(37, "shared")
    jobs = [
        job(shared + reference.prompt(n, n), 58 + n, seed=n, **each)
        for n, each in enumerate(options)
    ]
    with open_engine(folder, overlap=False) as engine:
        return jobs, generate(engine, jobs)


def test_masks_that_are_filled_ahead_change_no_answer(folder, varied, monkeypatch):
    jobs, expected = varied
    threads = set()  # that wait for the device, and would open a context on the first GPU
    monkeypatch.setattr(masks, "make_current", lambda _: threads.add(threading.current_thread()))
    settings = dict(max_total_tokens=176, chunked_prefill_size=14, max_running_requests=5)
    with open_engine(folder, **settings) as engine:
        answers = generate(engine, jobs)
        assert engine.scheduler.preemptions > 2
    assert threads and threading.main_thread() not in threads
    assert [(each.tokens, each.end) for each in answers] == [(a.tokens, a.end) for a in expected]


@pytest.mark.parametrize(("crowded", "overlap"), [(False, False), (False, True), (True, True)])
def test_every_kind_of_answer_is_unchanged(folder, drafting, varied, crowded, overlap):
    jobs, expected = varied
    assert {answer.end.reason for answer in expected} == {Finish.STOP, Finish.LENGTH}
    settings = dict(max_total_tokens=176, chunked_prefill_size=14) if crowded else {}
    with open_engine(folder, overlap=overlap, max_running_requests=3, **drafting, **settings) as e:
        answers, rate = acceptance(e, jobs)
        assert (e.scheduler.preemptions > 0) == crowded
    assert 0 < rate < 1
    for answer, plain in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.end) == (plain.tokens, plain.end)
        values = [[each.value for each in one.logprobs] for one in (answer, plain)]
        assert values[0] == pytest.approx(values[1], abs=1e-3)


def test_a_pass_is_launched_before_the_last_steps_drafts_are_read(folder, drafting, monkeypatch):
    """Up to the very end of the context, which the last such pass may overstep by a token."""
    events, forward, wait = [], Engine._launch, PendingTokens.wait

    def launch(engine, step):
        events.append("plain" if step.depths is None else "drafts")
        forward(engine, step)

    few = dict(logit_bias=dict.fromkeys((3, 4), 99.0), temperature=3.0)
    jobs = [job([n] * (n + 1), 47 - n, seed=n, **few) for n in range(6)]
    settings = dict(context_length=48, max_running_requests=1)
    with open_engine(folder, **settings) as engine:
        expected = [answer.tokens for answer in generate(engine, jobs)]
    monkeypatch.setattr(Engine, "_launch", launch)
    monkeypatch.setattr(PendingTokens, "wait", lambda own: events.append("read") or wait(own))
    with open_engine(folder, **settings, **drafting) as engine:
        assert [answer.tokens for answer in generate(engine, jobs)] == expected
    launches = [at for at, event in enumerate(events) if event != "read"]
    drafted = [number for number, at in enumerate(launches) if events[at] == "drafts"]
    assert len(drafted) > 5
    assert all(events[: launches[number + 1]].count("read") == number for number in drafted)


def test_a_grammar_forgets_the_drafts_in_flight_at_a_preemption(folder):
    text = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loop = constraint({"type": "regex", "pattern": "(ab,){15}"})
    options = dict(constraint=loop, stop_token_ids=(text.token_to_id("<|end|>"),))
    settings = dict(context_length=64, max_total_tokens=96, max_running_requests=3)
    with open_engine(folder, speculative_algorithm="NGRAM", **settings) as engine:
        for k in range(11):
            jobs = [job([n] * (1 + k * n % 11), 50, **options) for n in range(3)]
            answers, _ = acceptance(engine, jobs)
            assert [text.decode(answer.tokens[:-1]) for answer in answers] == ["ab," * 15] * 3
        assert engine.scheduler.preemptions > 10


def test_requests_that_just_fit_are_not_preempted_for_drafts(folder, blurred):
    settings = dict(context_length=64, max_total_tokens=64, max_running_requests=2)
    with open_engine(folder, **settings, **blurred) as engine:
        for length in range(1, 9):
            acceptance(engine, [job([n] * length, 33 - length, temperature=1.0) for n in (1, 2)])
        assert not engine.scheduler.preemptions


def test_matches_transformers(folder, reference, blurred):
    with open_engine(folder, **blurred) as engine:
        logits_processors(engine, reference)
        prompt_logprobs(engine, reference)
    prompts, jobs, adjust = looping_jobs(reference)
    with open_engine(folder, speculative_algorithm="NGRAM") as engine:
        for prompt, answer in zip(prompts, acceptance(engine, jobs)[0], strict=True):
            reference.assert_greedy(prompt, answer, adjust)


@pytest.mark.parametrize("family", ["gemma4", "llama4", "glm4_moe", "glm5"])
def test_drafts_over_shared_layers_chunks_and_glms_prediction_layer(tmp_path, family):
    if family.startswith("glm"):
        folder, _ = predicting_checkpoint(tmp_path, family, tokenizer=None)
    else:
        folder = tiny_checkpoint(tmp_path, family, tokenizer=None)
    reference = Reference(folder, tolerance=1e-3)
    prompts, jobs, adjust = looping_jobs(reference)
    algorithm = "NEXTN" if family.startswith("glm") else "NGRAM"
    with open_engine(folder, speculative_algorithm=algorithm) as engine:
        for prompt, answer in zip(prompts, acceptance(engine, jobs)[0], strict=True):
            reference.assert_greedy(prompt, answer, adjust)


def test_sampled_answers_have_the_models_distribution(folder, reference, blurred, monkeypatch):
    """Pearson's test on whole three-token answers, against transformers' probabilities."""
    keep_hoping(monkeypatch)
    prompt, chances, samples = reference.prompt(6, 0), {(): 1.0}, 300
    for _ in range(3):
        tops = {text: reference.logits([*prompt, *text])[-1].topk(2) for text in chances}
        chances = {
            (*text, token): chances[text] * chance
            for text, top in tops.items()
            for token, chance in zip(
                top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
            )
        }
    jobs = [job(prompt, 3, temperature=1.0, top_k=2, seed=seed) for seed in range(samples)]
    with open_engine(folder, max_running_requests=4, **blurred) as engine:
        answers, rate = acceptance(engine, jobs)
        assert engine.load().drafted_tokens > samples / 2
    counts = Counter(tuple(answer.tokens) for answer in answers)
    assert 0.1 < rate < 0.9
    assert counts.keys() <= chances.keys()
    statistic = sum(
        (counts[text] - samples * p) ** 2 / (samples * p) for text, p in chances.items()
    )
    assert statistic < 24.3  # 7 degrees of freedom, p = 0.001


def test_a_model_that_drafts_for_itself_is_never_wrong(folder, reference):
    """So the draft's KV is whole: after accepted drafts, prefix hits and copied pages."""
    with open_engine(folder, chunked_prefill_size=20, **itself(folder)) as engine:
        prompts = [reference.prompt(length, 0) for length in (9, 40, 59)]
        for temperature in (0.0, 1.0):
            jobs = [job(prompt, 40, temperature=temperature) for prompt in prompts]
            assert acceptance(engine, jobs)[1] == 1


def test_nor_is_it_wrong_when_a_step_has_fewer_drafts_than_the_last(folder, reference):
    jobs = [job(reference.prompt(3 + n, n), 12 + 7 * n, temperature=1.0) for n in range(10)]
    with open_engine(folder, max_running_requests=4, **itself(folder)) as engine:
        assert acceptance(engine, jobs)[1] == 1


@pytest.mark.parametrize(("family", "draft_passes"), [("llama", []), ("gpt_oss", [1 + 2 * 3])])
def test_a_draft_model_rests_on_a_busy_server_or_with_windows_follows_by_pages(
    tokenizer, tmp_path, family, draft_passes, monkeypatch
):
    """And leaves no gap, either for a request that goes on or for one that finds its pages."""
    folder = tiny_checkpoint(tmp_path, family, tokenizer=tokenizer)
    passes, forward = Counter(), PlainRunner.forward
    monkeypatch.setattr(
        PlainRunner, "forward", lambda own, plan: (passes.update([own]), forward(own, plan))
    )
    prompts = [[n, 7, 8] for n in range(12)]
    with open_engine(folder, chunked_prefill_size=64, **itself(folder)) as engine:
        answers = generate(engine, [job(prompt, 40, temperature=1.0) for prompt in prompts])
        assert sorted(passes.values()) == [*draft_passes, 40]  # two pages of 12 rows, by 64s
        pairs = [*zip(prompts, answers, strict=True)]
        turns = [job(prompt + answer.tokens, 9) for prompt, answer in pairs[:2]]
        answers, rate = acceptance(engine, turns)
        assert rate == 1 and all(answer.cached_tokens == 32 for answer in answers)
        uneven = [job([n, 9], 8 if n else 30, temperature=1.0) for n in range(12)]
        assert acceptance(engine, uneven)[1] == 1


def test_a_draft_model_catches_up_once_and_only_for_long_answers(folder, reference, monkeypatch):
    tokens, forward = Counter(), PlainRunner.forward

    def count(runner, plan):
        tokens[runner is engine._runner] += len(plan.tokens)
        forward(runner, plan)

    def computed_by_draft(jobs):
        tokens.clear()
        generate(engine, jobs)
        return tokens[False]

    monkeypatch.setattr(PlainRunner, "forward", count)
    crowd = [job([n, 9], 3) for n in range(12)]
    with open_engine(folder, chunked_prefill_size=64, **itself(folder)) as engine:
        assert computed_by_draft([*crowd, job(reference.prompt(300, 0), 12)]) == 0
        assert computed_by_draft([*crowd, job(prompt := reference.prompt(300, 1), 60)]) > 300
        assert computed_by_draft([job(prompt, 10)]) < 40
        assert computed_by_draft([job(reference.prompt(300, 0), 40)]) > 300  # cached, for one model
        assert 200 < computed_by_draft([job(reference.prompt(200, 2), 5)] * 4) < 300
        load = engine.load()
        assert load.accepted_drafts == load.drafted_tokens > 30


def test_a_draft_model_computes_the_pages_that_the_cache_swaps_in_or_reuses(folder, reference):
    crowd = [job([n, 9], 50) for n in range(8)]
    asked = [job(reference.prompt(length, 0), 50) for length in (32, 5)]
    with open_engine(folder, **itself(folder)) as engine:
        for _ in range(2):
            generate(engine, [*crowd, *asked])
            assert [acceptance(engine, [each])[1] for each in asked] == [1, 1]
            engine.flush_cache()


def test_the_prediction_layer_matches_transformers(folder, reference, monkeypatch):
    from safetensors.torch import load_file

    whole = Reference(folder.with_name("plain"), 0).model.model
    stored = load_file(folder / "model.safetensors")
    whole.layers, whole.config.num_hidden_layers = whole.layers[2:], 1
    whole.norm.weight.data = stored["model.layers.2.shared_head.norm.weight"]

    def predict(states, tokens):
        inputs = [("enorm", whole.embed_tokens(torch.tensor(tokens))), ("hnorm", states)]
        normed = [
            torch.rms_norm(x, x.shape[1:], stored[f"model.layers.2.{name}.weight"], 1e-6)
            for name, x in inputs
        ]
        joined = torch.cat(normed, 1) @ stored["model.layers.2.eh_proj.weight"].T
        state = whole(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1]
        return state, reference.model.lm_head(state)

    def states(text):
        return reference.model.model(torch.tensor([text])).last_hidden_state[0]

    settings = dict(speculative_algorithm="NEXTN")
    assert_guesses(folder, settings, reference, states, predict, monkeypatch)


def test_drafts_back_off_as_the_batch_grows_or_acceptance_falls(
    folder, reference, tokenizer, tmp_path
):
    def drafts_per_token(draft, requests):
        settings = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
        with open_engine(folder, **settings) as engine:
            generate(engine, [job(reference.prompt(3, n), 60) for n in range(requests)])
            return engine.load().drafted_tokens / (60 * requests)

    # Also with a vocabulary of another size.
    stranger = tiny_checkpoint(
        tmp_path, tokenizer=tokenizer, vocab_size=200, max_position_embeddings=8192
    )
    assert drafts_per_token(folder, 1) > 0.75
    assert 0.65 < drafts_per_token(folder, 4) < 0.75
    assert drafts_per_token(folder, 8) == 0
    assert 0 < drafts_per_token(stranger, 1) < 0.25


def test_new_requests_seldom_try_a_drafter_that_has_failed_the_others(folder, tmp_path):
    head = replace(LAYOUTS["EAGLE-3"], config={LAYER_IDS: [0, 1]}, reads=(0, 1))
    with open_engine(folder, **head.write(tmp_path, folder)) as engine:
        drafted = []
        for n in range(30):
            generate(engine, [job([n, 9], 10)])
            drafted.append(engine.load().drafted_tokens)
        assert engine.load().accepted_drafts == 0
    assert 3 <= drafted[-1] - drafted[0] <= 10


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (dict(max_position_embeddings=64), "pass --context-length 64"),
        (dict(tokenizer="smollm2"), "draft-model-path: the draft's tokenizer is not"),
        (None, "NEXTN needs a checkpoint"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused(tokenizer, tmp_path, draft, message):
    served = tiny_checkpoint(tmp_path / "served", tokenizer=tokenizer)
    settings = dict(speculative_algorithm="STANDALONE" if draft else "NEXTN")
    if draft:
        path = tiny_checkpoint(tmp_path / "draft", **dict(tokenizer=tokenizer) | draft)
        settings["speculative_draft_model_path"] = str(path)
    with pytest.raises(StartupError, match=message), open_engine(served, **settings):
        pass
