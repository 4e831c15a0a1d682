"""Images together with the other features."""

import copy
import random
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.harness.adapters import Merged
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, apply_output, generate, open_engine
from tests.harness.heads import LAYOUTS, with_prediction_layer
from tests.harness.image_cases import images_of
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.wire import Pixels
from trunkline.workers.features.images import limits
from trunkline.workers.features.kv_transfer.prefill import KVExporter

WEIGHTS = "model.safetensors"
DIGITS = Constraint(lark=("start: /[0-9]{40}/",))


def test_prompt_logprobs_and_an_adapter_match_transformers(seeing, tmp_path):
    own = seeing("qwen3_vl")
    base = SimpleNamespace(model=own.whole.model, vocab=0, tolerance=0)
    merged = Merged(base, tmp_path / "adapter", r"model\.language_model\..*\.(q|v|up)_proj")
    tuned, prompt = copy.copy(own), own.compose(4, "a", 3, "bb", 2)
    tuned.whole = copy.copy(own.whole)
    tuned.whole.model = merged.model
    settings = dict(enable_lora=True, max_lora_rank=8)
    with open_engine(
        own.folder, chunked_prefill_size=13, max_total_tokens=512, **settings
    ) as engine:
        jobs = [prompt.job(), replace(prompt.job(), adapter=merged.adapter)]
        plain, adapted = generate(engine, jobs, own.pixels)
        [scored] = own.ask(engine, [prompt], prompt_logprobs=True)
    own.check(prompt, plain)
    tuned.check(prompt, adapted)
    assert plain.tokens != adapted.tokens
    own.assert_logprobs(own.logits(prompt.tokens)[:-1], prompt.tokens[1:], scored.prompt_logprobs)


def test_stored_pages_serve_only_their_own_picture_and_spare_its_pixels(seeing, tmp_path):
    own = seeing("qwen3_vl")
    settings = dict(enable_hierarchical_cache=True, hicache_storage_dir=str(tmp_path))
    settings |= dict(max_total_tokens=256, hicache_ratio=4, hicache_storage_timeout=60)
    first, other = (own.compose(20, name, 20) for name in "ab")
    with open_engine(own.folder, **settings) as engine:
        own.ask(engine, [first])
    with open_engine(own.folder, **settings) as engine:
        # In turn, since the second takes four tokens from a page that the first has fetched.
        answers = own.ask(engine, [first]) + own.ask(engine, [other])
    assert [(each.cached_tokens, len(each.wanted)) for each in answers] == [(64, 0), (20, 1)]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_decode_worker_needs_no_pixels_for_pages_that_it_is_handed(seeing, family):
    own = seeing(family)
    prompt = own.compose(3, "a", 20)
    settings = dict(max_total_tokens=1024, disaggregation_timeout=60)
    settings["disaggregation_transfer_backend"] = "tcp"
    with (
        open_engine(own.folder, disaggregation_mode="prefill", **settings) as prefill,
        open_engine(own.folder, disaggregation_mode="decode", **settings) as decode,
    ):
        [first], job = own.ask(prefill, [prompt], 1), prompt.job()
        source = next(each.address for each in prefill.features if isinstance(each, KVExporter))
        tokens = job.tokens + np.int32(first.tokens).tobytes()
        resumed = replace(job, tokens=tokens, resumed=True, pages_from=source)
        [rest] = generate(decode, [resumed], after_step=lambda: (prefill.step(), time.sleep(0.001)))
        assert decode.load().transferred_pages > 0
    own.check(prompt, Answer(first.tokens + rest.tokens, first.logprobs + rest.logprobs))


def drafting(algorithm, own, folder):
    """The checkpoint to serve, and the settings."""
    if algorithm == "EAGLE":
        return own.folder, LAYOUTS["EAGLE"].write(folder, _text_config(own, folder))
    settings = dict(speculative_algorithm=algorithm)
    if algorithm == "STANDALONE":  # a hybrid, whose snapshots must keep out of a block
        draft = tiny_checkpoint(folder / "draft", "qwen3_5", tokenizer=None)
        shutil.copy(own.folder / "tokenizer.json", draft)
        settings["speculative_draft_model_path"] = str(draft)
    if algorithm != "NEXTN":
        return own.folder, settings
    served = shutil.copytree(own.folder, folder / "whole")
    layer = load_file(with_prediction_layer(folder, own.family, tokenizer=None)[0] / WEIGHTS)
    layer = {name: each for name, each in layer.items() if name.startswith("mtp.")}
    save_file(load_file(served / WEIGHTS) | layer, served / WEIGHTS, metadata={"format": "pt"})
    return served, settings


def _text_config(own, folder):
    own.whole.model.config.text_config.save_pretrained(folder / "text")
    return folder / "text"


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [("qwen3_5", "NEXTN"), ("gemma3", "STANDALONE"), ("qwen3_vl", "EAGLE"), ("idefics3", "NGRAM")],
)
def test_a_seeded_mix_in_little_memory(seeing, family, algorithm, tmp_path, monkeypatch):
    """Drafts, grammars, host pages, aborts, flushes and late pixels change no answer."""
    own, rng = seeing(family), random.Random(family)
    jobs = []
    for number in range(10):
        names = rng.choices(["a", "b", "cc", "ddd"], k=rng.randrange(3))
        prompt = own.compose(rng.choice([2, 17]), *(x for name in names for x in (name, 3)))
        options = dict(
            temperature=rng.choice([0.0, 1.0]), seed=number, salt=rng.choice([b"", b"s"])
        )
        options["constraint"] = rng.choice([None, None, DIGITS])
        job = prompt.job(rng.choice([2, 30]), **options)
        cut = rng.randrange(len(prompt.tokens))
        jobs.append(replace(job, tenant=rng.choice("ab"), boundaries=(cut,)))
    with open_engine(own.folder, disable_radix_cache=True, max_total_tokens=4096) as engine:
        expected = [answer.tokens for answer in generate(engine, jobs, own.pixels)]

    monkeypatch.setattr(limits, "PIXEL_BYTES", 20_000)
    monkeypatch.setattr(limits, "CACHED_OUTPUTS", rng.choice([8, 80]))
    folder, settings = drafting(algorithm, own, tmp_path)
    settings |= dict(max_total_tokens=224, chunked_prefill_size=37, max_running_requests=4)
    with open_engine(folder, enable_hierarchical_cache=True, hicache_ratio=2, **settings) as engine:
        answers, coming, aborted = [Answer() for _ in jobs], [], rng.sample(range(len(jobs)), 2)
        for number, job in enumerate(jobs):
            engine.submit("gateway", number, job)
        while not engine.idle:
            for output in engine.step().values():
                apply_output(answers, output)
                coming += [(n, each) for n, digests in output.wanted.items() for each in digests]
            if coming and rng.random() < 0.3:
                number, digest = coming.pop(rng.randrange(len(coming)))
                engine.supply("gateway", Pixels(number, digest, own.pixels[digest]))
            if rng.random() < 0.05:
                engine.abort("gateway", rng.choice(aborted))
            if rng.random() < 0.02:
                engine.flush_cache()
            assert images_of(engine).cache.total <= limits.CACHED_OUTPUTS
        engine.scheduler.pool.audit()
        engine.flush_cache()
        assert images_of(engine).pixels.total == images_of(engine).cache.total == 0
        assert engine.load().drafted_tokens > 0
    for number, answer in enumerate(answers):
        assert (
            answer.tokens == expected[number][: len(answer.tokens) if number in aborted else None]
        )
