"""New weights, a pause and a sleep in a real engine, against one that started on those weights."""

import itertools
import json
import random

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from tests.harness import rollout_cases
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import predicting_checkpoint
from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.image_cases import Seeing
from tests.harness.quantized import gptq, quantized_checkpoint
from tests.harness.rollouts import run, scores, send
from tests.harness.vision_checkpoints import tiny_vision_checkpoint
from trunkline.protocol.rollouts import MEMORIES, Check, Folder
from trunkline.workers.features.rollouts import updater
from trunkline.workers.features.rollouts.tasks import Become, Fill

SMALL = dict(max_total_tokens=512, max_running_requests=4)


def write(folder, kind, seed):
    if kind == "gptq":
        quantized_checkpoint(folder, folder / "twin", "qwen3", gptq(group_size=16), seed=seed)
    elif kind.startswith("tied"):
        tiny_checkpoint(folder, tokenizer=None, seed=seed, tie_word_embeddings=True)
    else:
        tiny_checkpoint(folder, kind.removesuffix(" generic"), tokenizer=None, seed=seed)
    return folder


def load(engine, folder):
    origin = Folder(str(folder))
    error, fingerprint = run(engine, Check(origin))
    return error or run(engine, Fill(origin, fingerprint, False)).error


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("model"), "llama", seed) for seed in (0, 1)]


@pytest.mark.parametrize(
    "kind",
    [
        "tied",
        "tied bfloat16",
        "gptq",
        "gemma3",
        "gpt_oss",
        "deepseek_v3",
        "qwen3_next",
        "mixtral generic",
    ],
)
def test_tensors_sent_one_by_one_in_any_order_and_a_sleep(tmp_path, kind):
    old, new = (write(tmp_path / str(seed), kind, seed) for seed in (0, 1))
    settings = SMALL | {"model_impl": "transformers" if "generic" in kind else "auto"}
    settings["dtype"] = "bfloat16" if "bfloat16" in kind else "auto"
    with open_engine(new, **settings) as engine:
        expected = scores(engine)
    tensors = [*load_file(new / "model.safetensors").items()]
    random.Random(0).shuffle(tensors)
    with open_engine(old, **settings) as engine:
        before, own = scores(engine), engine.rollouts.updater
        own.distrust()
        for name, tensor in tensors:
            assert own.incomplete
            assert not send(engine, {name: tensor})
        assert not own.incomplete
        for asleep in (MEMORIES, ("kv_cache",), ()):
            assert not run(engine, Become(asleep)).error
        engine.flush_cache()
        assert torch.equal(scores(engine), expected)
        assert not load(engine, old)
        assert torch.equal(scores(engine), before) and not torch.equal(before, expected)


def test_a_bad_update_names_its_cause_and_writes_nothing(folders, tmp_path):
    tensors = load_file(folders[1] / "model.safetensors")
    wider = tiny_checkpoint(tmp_path / "wider", tokenizer=None, intermediate_size=48)
    with open_engine(folders[0], **SMALL) as engine:
        before = scores(engine)
        assert "has shape [3]" in send(engine, tensors | {"model.norm.weight": torch.ones(3)})
        assert "such as model.other" in send(engine, tensors | {"model.other": torch.ones(3)})
        assert "broadcast failed" in send(engine, tensors, arriving=5)
        assert "another `intermediate_size`" in load(engine, wider)
        (wider / "config.json").write_text(json.dumps({}))
        assert "has shape" in load(engine, wider)
        (wider / "model.safetensors").unlink()
        assert "has no model.safetensors" in load(engine, wider)
        assert "is not a folder" in load(engine, tmp_path / "nowhere")
        assert "no longer holds" in run(engine, Fill(Folder(str(folders[1])), "old", False)).error
        assert torch.equal(scores(engine), before) and not engine.rollouts.updater.incomplete


def test_what_transformers_saves_or_reverts_is_taken(tmp_path):
    """It renames this family's kinds of layers, and stacks its experts."""
    old, new = (write(tmp_path / str(seed), "granite4_h", seed) for seed in (0, 1))
    reference, saved = Reference(new, 1e-3), tmp_path / "saved"
    model, prompt = reference.model, reference.prompt(20, 0)
    model.save_pretrained(saved)
    with open_engine(old, **SMALL) as engine:
        assert not load(engine, saved)
        reference.assert_greedy(prompt, generate(engine, [job(prompt, logprobs=1)])[0])
        expected = scores(engine)
        assert not load(engine, old)
        assert not send(engine, revert_weight_conversion(model, model.state_dict()))
        assert torch.equal(scores(engine), expected)
        config = json.loads((saved / "config.json").read_text())
        config["layer_types"].sort()
        (saved / "config.json").write_text(json.dumps(config))
        assert "another `layer_types`" in load(engine, saved)


def test_a_trainer_may_lack_the_prediction_layer(tmp_path):
    old, new = (
        predicting_checkpoint(tmp_path / str(seed), tokenizer=None, seed=seed)[0] for seed in (0, 1)
    )
    reference = Reference(new, 1e-3)
    prompt, file = reference.prompt(20, 0), new / "model.safetensors"
    tensors = {name: each for name, each in load_file(file).items() if ".layers.2." not in name}
    (new := tmp_path / "saved").mkdir()
    save_file(tensors, new / file.name)
    (new / "config.json").write_text((old / "config.json").read_text())
    with open_engine(old, speculative_algorithm="NEXTN", **SMALL) as engine:
        engine.rollouts.updater.distrust()
        assert not (send(engine, tensors) or engine.rollouts.updater.incomplete)
        assert not (load(engine, old) or load(engine, new))
        reference.assert_greedy(prompt, generate(engine, [job(prompt, logprobs=1)])[0])


def test_what_a_dying_trainer_has_written_is_distrusted(folders, monkeypatch):
    monkeypatch.setattr(updater, "BATCH_BYTES", 1)
    tensors = load_file(folders[1] / "model.safetensors")
    with open_engine(folders[0], **SMALL) as engine:
        assert send(engine, tensors, arriving=3)
        assert engine.rollouts.updater.incomplete == {*[*tensors][:3]}


def test_no_tier_serves_pages_of_other_weights_and_a_kept_answer_goes_on(folders, tmp_path):
    old, new = (Reference(folder, 1e-3) for folder in folders)
    tiers = dict(hicache_storage_dir=str(tmp_path), hicache_storage_timeout=60)
    prompt, answer = old.prompt(70, 0), Answer()
    with open_engine(folders[0], enable_hierarchical_cache=True, **SMALL, **tiers) as engine:
        generate(engine, [job(prompt)])
    with open_engine(folders[0], enable_hierarchical_cache=True, **SMALL, **tiers) as engine:

        def step_until(condition):
            while not condition():
                for output in engine.step().values():
                    apply_output([answer], output)

        engine.submit("gateway", 0, job(prompt, 12, logprobs=1))
        step_until(lambda: len(answer.tokens) == 5)
        assert answer.cached_tokens == 64
        engine.gate.closed = True
        engine.retract(abort=False)
        step_until(lambda: engine.quiet)
        assert (len(answer.tokens), engine.load().waiting) == (5, 1)
        assert not load(engine, folders[1])
        engine.gate.closed, engine.gate.weights = False, b"new"
        step_until(lambda: engine.idle)
        assert generate(engine, [job(prompt)])[0].cached_tokens >= 64
    old.assert_greedy(prompt, Answer(answer.tokens[:5], answer.logprobs[:5]))
    new.assert_greedy(prompt + answer.tokens[:5], Answer(answer.tokens[5:], answer.logprobs[5:]))
    assert len(answer.tokens) == 12


def test_images_are_seen_anew_by_the_updated_tower(tmp_path):
    old, new = (
        Seeing(tiny_vision_checkpoint(tmp_path / str(seed), "idefics3", seed=seed), "idefics3")
        for seed in (0, 1)
    )
    with open_engine(old.folder, **SMALL) as engine:
        old.ask(engine, [old.compose(5, "a", 20)])
        engine.flush_cache()
        assert not send(engine, load_file(new.folder / "model.safetensors"))
        new.ask(engine, [new.compose(5, "a", 20)])


def test_requests_kept_through_many_pauses_lose_and_repeat_nothing(tmp_path):
    reference = Reference(tiny_checkpoint(tmp_path, "qwen3_moe", tokenizer=None), 1e-3)
    prompts = [reference.prompt(length, length) for length in (5, 40)]
    jobs = [rollout_cases.routed(each, 20, prompt_logprobs=True) for each in prompts]
    settings = dict(enable_return_routed_experts=True, speculative_algorithm="NGRAM")
    with open_engine(tmp_path, chunked_prefill_size=16, **SMALL, **settings) as engine:
        expected, steps = generate(engine, jobs), itertools.count()

        def pause():
            engine.gate.closed = next(steps) % 7 == 1
            if engine.gate.closed:
                engine.retract(abort=False)

        for answer, whole in zip(generate(engine, jobs, after_step=pause), expected, strict=True):
            assert (answer.tokens, answer.routes) == (whole.tokens, whole.routes)
            assert len(answer.prompt_logprobs) == len(whole.prompt_logprobs)


def test_a_cpu_gives_its_memory_back(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizer=None, vocab_size=65536)
    with open_engine(folder, max_total_tokens=65536, max_running_requests=4) as engine:
        before = scores(engine)
        cache = sum(run.fill_(1).nbytes for run in engine.cache.runs)
        weights = (folder / "model.safetensors").stat().st_size // 2  # packed in 16 bits at best
        engine.flush_cache()
        run(engine, Become(()))  # which returns what is free already
        for asleep, size in ((("kv_cache",), cache), (MEMORIES, weights)):
            awake = psutil.Process().memory_info().rss
            run(engine, Become(asleep))
            assert awake - psutil.Process().memory_info().rss > 0.8 * size
        run(engine, Become(()))
        assert torch.equal(scores(engine), before)
