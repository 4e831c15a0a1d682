"""EAGLE heads and prediction layers compute what they were trained to, and change no answer."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness.adapters import Merged, assert_mixed_batch
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import acceptance, assert_guesses, keep_hoping, watch_guesses
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.flags import read
from tests.harness.heads import (
    LAYER_IDS,
    LAYOUTS,
    HeadReference,
    exact_head,
    with_prediction_layer,
)
from tests.harness.ranks import run_ranks
from tests.harness.tokenizer import write_byte_tokenizer
from tests.workers.features.speculation import drafting_rank
from trunkline.doctor.fit import Device, check_fit
from trunkline.doctor.model import ListedModel
from trunkline.shared.child import StartupError
from trunkline.supervision.drafts import with_verifier
from trunkline.workers.models.predictor import Predictor

EAGLE3 = LAYOUTS["EAGLE-3"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    shape = dict(num_hidden_layers=7, max_position_embeddings=256)
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, **shape)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model, 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_heads_logits_are_those_of_plain_torch(model, reference, layout, tmp_path, monkeypatch):
    head, stores, store = LAYOUTS[layout], [], Predictor.store
    monkeypatch.setattr(Predictor, "store", lambda *given: stores.append(store(*given)))
    settings = head.write(tmp_path, model)
    if head.draft_tokens:  # the config alone says what it is
        settings["speculative_algorithm"] = "EAGLE"
    own = HeadReference(head, tmp_path, reference.model)
    assert_guesses(model, settings, reference, own.states, own.predict, monkeypatch)
    assert bool(stores) == (head.depth == 1)  # while the batch was too large for drafts


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"])
def test_a_hybrids_prediction_layer_matches_transformers(family, tmp_path, monkeypatch):
    served, alone, (*norms, product) = with_prediction_layer(tmp_path, family, tokenizer=None)
    reference, layers = Reference(served, 1e-3), Reference(alone, 0).model.base_model
    model, offset, eps = reference.model, *((0, 1e-5) if family == "nemotron_h" else (1, 1e-6))

    def states(text):
        return model.base_model(torch.tensor([text]), use_cache=False).last_hidden_state[0]

    def predict(states, tokens):
        inputs = zip([model.get_input_embeddings().weight[tokens], states], norms, strict=True)
        normed = [torch.rms_norm(x, x.shape[1:], norm + offset, eps) for x, norm in inputs]
        joined = torch.cat(normed, 1) @ product.T
        state = layers(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1]
        return state, model.lm_head(state)

    settings = dict(speculative_algorithm="NEXTN")
    assert_guesses(served, settings, reference, states, predict, monkeypatch)


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3"])
def test_a_head_that_is_exactly_right_has_every_draft_accepted(algorithm, tmp_path):
    """Also after chunks of a prompt, and with pages that come back from the host."""
    model, settings = exact_head(tmp_path, algorithm)
    settings |= dict(max_total_tokens=208, chunked_prefill_size=20, enable_hierarchical_cache=True)
    prompts = [[*range(n, n + 4 + 4 * n)] for n in range(10)]
    with open_engine(model, hicache_ratio=8, **settings) as engine:
        for temperature in (0.0, 1.0):
            jobs = [job(prompt, 40, temperature=temperature) for prompt in prompts]
            answers, rate = acceptance(engine, jobs)
            assert rate == 1
            assert len({token for answer in answers for token in answer.tokens}) > 30  # no loop
        assert engine.load().host_hit_pages


def test_a_head_works_beside_adapters_and_in_eight_bits(model, reference, tmp_path):
    settings = EAGLE3.write(tmp_path / "head", model)
    tuned = Merged(reference, tmp_path / "adapter", r".*\.(q|down)_proj")
    with open_engine(model, enable_lora=True, **settings) as engine:
        assert_mixed_batch(engine, [reference, tuned], lengths=(20,))
        assert engine.load().drafted_tokens
    rounded, jobs = dict(quantization="fp8"), [job(reference.prompt(9, 0), 20, temperature=3.0)]
    with open_engine(model, **rounded) as plain, open_engine(model, **rounded | settings) as engine:
        assert acceptance(engine, jobs)[0][0].tokens == generate(plain, jobs)[0].tokens


def test_a_head_that_gives_nans_costs_only_its_drafts(model, reference, tmp_path, monkeypatch):
    keep_hoping(monkeypatch)
    settings = EAGLE3.write(tmp_path, model)
    weights = load_file(tmp_path / "model.safetensors")
    weights["fc.weight"][0] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    prompt = reference.prompt(20, 0)
    with open_engine(model, **settings) as engine:
        for _ in range(2):  # the second finds the first one's pages
            reference.assert_greedy(prompt, acceptance(engine, [job(prompt, 12)])[0][0])


def test_no_draft_reads_what_a_pages_last_owner_left(tmp_path, monkeypatch):
    """In FP8, among recurrent states, and after steps that only wrote the layer's K and V."""
    model = with_prediction_layer(tmp_path, "qwen3_5", tokenizer=None)[0]
    finite = []
    watch_guesses(monkeypatch, lambda logits, *_: finite.append(bool(logits.isfinite().all())))
    jobs = [job([n, *range(12)], 4 if n else 24, temperature=2.0) for n in range(10)]
    answers = []
    for drafting in ({}, dict(speculative_algorithm="NEXTN")):
        with open_engine(model, kv_cache_dtype="fp8_e4m3", max_total_tokens=4096, **drafting) as e:
            for run in e.cache.runs:
                run.fill_(0xFF)  # NaN in any type
            answers.append([answer.tokens for answer in generate(e, jobs)])
    assert answers[0] == answers[1]
    assert finite and all(finite)


def test_stored_pages_serve_only_the_head_that_wrote_them(model, reference, tmp_path):
    own, other = EAGLE3.write(tmp_path / "own", model), LAYOUTS["SpecForge"]
    tiers = dict(enable_hierarchical_cache=True, hicache_storage_dir=str(tmp_path / "pages"))
    tiers |= dict(max_total_tokens=256, hicache_storage_timeout=60)
    for settings, cached in [(own, 0), (other.write(tmp_path / "other", model), 0), (own, 64)]:
        with open_engine(model, **settings, **tiers) as engine:
            assert generate(engine, [job(reference.prompt(70, 0), 1)])[0].cached_tokens == cached


def test_two_ranks_draft_as_one_does(model, tokenizer, tmp_path):
    cases = {
        "head": (str(model), LAYOUTS["speculators"].write(tmp_path / "head", model)),
        "layer": (
            str(with_prediction_layer(tmp_path, "qwen3_5_moe", tokenizer=tokenizer)[0]),
            dict(speculative_algorithm="NEXTN"),
        ),
    }
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    seen = run_ranks(drafting_rank, 2, tmp_path)[0]
    for name, (folder, settings) in cases.items():
        with open_engine(folder, **settings) as engine:
            assert seen[name] == drafting_rank.outcome(engine)
            assert engine.load().accepted_drafts


def test_a_head_needs_no_weights_beside_a_dummy_model(model, tmp_path):
    settings = EAGLE3.write(tmp_path, model)
    (tmp_path / "model.safetensors").unlink()
    with open_engine(model, load_format="dummy", **settings) as engine:
        assert len(acceptance(engine, [job([1, 2, 3], 12)])[0][0].tokens) == 12


def test_a_copy_without_its_prediction_layer_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3_5", tokenizer=None)
    refused = pytest.raises(StartupError, match=r"NEXTN needs .* has no tensor mtp\.")
    with refused, open_engine(folder, speculative_algorithm="NEXTN"):
        pass


def test_a_speculators_head_may_stand_for_its_model(model, tmp_path):
    named = {"speculators_config": {"verifier": {"name_or_path": str(model)}}}
    replace(EAGLE3, config=named).write(tmp_path, model)
    drafting = f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {tmp_path}"
    whole = read(f"{model} {drafting} --served-model-name {tmp_path}")
    assert with_verifier(read(str(tmp_path))) == with_verifier(whole) == whole


def _pickled(folder):
    shutil.move(folder / "model.safetensors", folder / "pytorch_model.bin")


def _without_map(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if k != "d2t"}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_pickled, "pickled"),
        (_without_map, "no tensor d2t"),
        (dict(vocab_size=999), "is for a model of 999 tokens"),
        (dict(target_hidden_size=32), "hidden size 32, but the served one has 258 and 64"),
        ({LAYER_IDS: [1, 2, 7]}, r"layers \[1, 2, 7\], which are not 3 of the served model's 7"),
        ({LAYER_IDS: [1, 2]}, r"fc.weight has shape \[64, 192\]"),
        (dict(eagle_config=[]), "eagle_config"),
        (dict(speculators_model_type="dflash"), "only eagle3 is read, and this is dflash"),
    ],
)
def test_a_head_that_cannot_work_is_refused_by_a_worker_and_the_doctor(
    model, tmp_path, change, message
):
    settings = replace(EAGLE3, config={} if callable(change) else change).write(tmp_path, model)
    if callable(change):
        change(tmp_path)
    named = f"^--speculative-draft-model-path: .*{message}"
    with pytest.raises(StartupError, match=named), open_engine(model, **settings):
        pass
    line = read(f"{model} --speculative-algorithm EAGLE3 --speculative-draft-model-path {tmp_path}")
    finding = check_fit(ListedModel.read(line.model, None, None), line, Device(2**32, 2**32, 1))
    assert finding.level == "FAILED" and re.search(message, finding.fact)


def test_a_map_that_leaves_the_vocabulary_is_refused(model, tmp_path):
    settings = EAGLE3.write(tmp_path, model)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | {"d2t": weights["d2t"] + 200}, tmp_path / "model.safetensors")
    with (
        pytest.raises(StartupError, match="d2t names tokens beyond"),
        open_engine(model, **settings),
    ):
        pass
