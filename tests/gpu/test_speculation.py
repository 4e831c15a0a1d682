"""Drafts verified in CUDA graphs, against transformers in float32."""

import json
import re

import pytest
from tokenizers import Tokenizer

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import (
    acceptance,
    blurred_copy,
    keep_hoping,
    looping_jobs,
    predicting_checkpoint,
)
from tests.harness.engine import job, open_engine
from tests.harness.engine_cases import Reference, logits_processors, mixed_batch
from tests.harness.heads import LAYOUTS, exact_head, with_prediction_layer
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.protocol.constraints import Constraint

SHAPE = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=1024)
SETTINGS = dict(max_total_tokens=8192, max_running_requests=32, chunked_prefill_size=100)
ROUNDING = 0.2


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "NEXTN", "MTP", *LAYOUTS])
def test_answers_are_the_models_own(device, tmp_path, algorithm, monkeypatch):
    keep_hoping(monkeypatch)
    tokenizer, settings = write_byte_tokenizer(tmp_path), dict(speculative_algorithm=algorithm)
    if algorithm == "NEXTN":
        latents = dict(kv_lora_rank=512, qk_rope_head_dim=64)
        folder, _ = predicting_checkpoint(tmp_path, tokenizer=tokenizer, **SHAPE, **latents)
    elif algorithm == "MTP":  # over recurrent state
        folder = with_prediction_layer(tmp_path, "qwen3_5", tokenizer=tokenizer, **SHAPE)[0]
        settings["speculative_algorithm"] = "NEXTN"
    else:
        shape = SHAPE | dict(num_hidden_layers=7 if algorithm in LAYOUTS else 2)
        folder = tiny_checkpoint(tmp_path / "model", "qwen3", tokenizer=tokenizer, **shape)
    if algorithm in LAYOUTS:
        settings = LAYOUTS[algorithm].write(tmp_path / "head", folder, head_dim=128)
    if algorithm == "STANDALONE":
        settings["speculative_draft_model_path"] = str(blurred_copy(folder, tmp_path / "draft"))
    reference = Reference(folder, ROUNDING)
    prompts, jobs, adjust = looping_jobs(reference)
    with open_engine(folder, str(device), **settings, **SETTINGS) as engine:
        mixed_batch(engine, reference)
        logits_processors(engine, reference)
        for prompt, answer in zip(prompts, acceptance(engine, jobs)[0], strict=True):
            reference.assert_greedy(prompt, answer, adjust)

        # So hot that a model's drafts often hold, since they are drawn with the same noise.
        few = dict(logit_bias=dict.fromkeys((3, 4), 99.0) if algorithm == "NGRAM" else {})
        hot = [job(prompt, 60, temperature=4.0, logprobs=1, **few) for prompt in prompts]
        answers, rate = acceptance(engine, hot)
        assert rate > (0.07 if algorithm in LAYOUTS else 0.15)  # some heads lack most tokens
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = reference.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
            reference.assert_logprobs(logits, answer.tokens, answer.logprobs)

        pattern, text = "(ab[0-9],){9}", Tokenizer.from_file(str(folder / "tokenizer.json"))
        grammar = {"type": "structural_tag", "format": {"type": "regex", "pattern": pattern}}
        options = dict(temperature=4.0, stop_token_ids=(text.token_to_id("<|end|>"),))
        held = [
            job(each, 60, constraint=Constraint(json.dumps(grammar)), **options) for each in prompts
        ]
        for answer in acceptance(engine, held)[0]:
            assert re.fullmatch(pattern, text.decode(answer.tokens[:-1]))


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3"])
def test_an_exact_head_is_right_after_steps_that_only_wrote_its_kv(device, tmp_path, algorithm):
    """But for rounding. With 80 requests, a step has no room for drafts."""
    model, settings = exact_head(tmp_path, algorithm)
    jobs = [job([n, 1, 2, 3], 10 if n > 3 else 80, temperature=1.0) for n in range(80)]
    with open_engine(model, str(device), max_total_tokens=8192, **settings) as engine:
        assert acceptance(engine, jobs)[1] > 0.7


@pytest.mark.interpretable
def test_the_device_goes_on_from_the_drafts_that_it_accepted(device, gpu_backend, tmp_path):
    """A wrong position would change the text, and a wrong state or noise the exact drafts."""
    model, settings = exact_head(tmp_path, "EAGLE3")
    settings |= dict(dtype="float16", context_length=64, max_total_tokens=256)
    jobs, answers = [job([n, 1, 2, 3] * 3, 14, temperature=1.0, seed=n) for n in range(2)], []
    for overlap in (False, True):
        with open_engine(model, str(device), overlap=overlap, **settings) as engine:
            whole, rate = acceptance(engine, jobs)
        assert rate > 0.8
        answers.append([answer.tokens for answer in whole])
    assert answers[0] == answers[1]
