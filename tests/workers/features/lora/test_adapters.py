"""A real engine with adapters, against `peft` in float32."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.harness.adapters import ODD, WIDE, Merged, Tuned, assert_mixed_batch, job_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.quantized import awq, quantized_checkpoint
from trunkline.protocol.wire import Finish, Refusal
from trunkline.shared.adapters import CONFIG_FILE, WEIGHTS_FILE, identify, preload
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import LoraSettings, Settings
from trunkline.workers.build import build_rank
from trunkline.workers.features.lora.stack import most_segments, segment_table
from trunkline.workers.parallel.group import Group

SETTINGS = dict(enable_lora=True, max_lora_rank=32, max_total_tokens=4096, chunked_prefill_size=48)
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen2", tokenizer=None)


@pytest.fixture(scope="module")
def base(folder):
    return Reference(folder, 1e-3)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    kinds = [(WIDE, torch.float32), (ODD, torch.bfloat16), (WIDE, torch.float16)]
    return [
        Tuned(base, tmp_path_factory.mktemp("adapter"), config, seed=seed, dtype=dtype)
        for seed, (config, dtype) in enumerate(kinds)
    ]


@pytest.fixture(scope="module")
def engine(folder):
    with open_engine(folder, **SETTINGS) as engine:
        yield engine


def copy_of(reference, folder):
    return shutil.copytree(reference.folder, folder, dirs_exist_ok=True)


def answer_with(engine, adapter, prompt=(1, 2, 3)):
    return generate(engine, [replace(job(prompt), adapter=adapter)])[0]


def test_a_mixed_batch_matches_peft_and_shares_no_page(engine, base, tuned):
    first = assert_mixed_batch(engine, [base, *tuned])
    again = assert_mixed_batch(engine, [base, *tuned])
    assert all(answer.cached_tokens < 16 for answer in first)
    assert all(answer.cached_tokens >= 64 for answer in again[:4])


@pytest.mark.parametrize(
    "settings",
    [
        dict(max_loras_per_batch=1, max_loaded_loras=1),
        dict(max_loras_per_batch=2, max_total_tokens=128, overlap=False),
        dict(speculative_algorithm="NGRAM"),
    ],
    ids=["one slot", "preemption", "speculation"],
)
def test_it_matches_peft_with(folder, base, tuned, settings):
    with open_engine(folder, **SETTINGS | settings) as engine:
        assert_mixed_batch(engine, [base, *tuned])


LATENT = ["kv_a_proj_with_mqa", "o_proj"]


@pytest.mark.parametrize(
    ("family", "config", "targets"),
    [
        ("granite4", {}, ["input_linear", "output_linear", "k_proj"]),
        ("qwen3_5", {}, r".*\.(in_proj_\w+|out_proj|q_proj)"),
        ("nemotron_h", {}, r".*\.(in_proj|fc\d_latent_proj|(mixer|shared_experts)\.up_proj)"),
        ("phi3", {}, ["qkv_proj", "gate_up_proj"]),
        ("glm4", {}, ["q_proj", "k_proj", "v_proj"]),
        ("gemma4", {}, ["q_proj", "gate_proj", "per_layer_input_gate", "per_layer_projection"]),
        ("gemma4_moe", {}, ["k_proj"]),
        ("lfm2", {}, ["in_proj", "out_proj", "w3"]),
        ("deepseek_v3", {"q_lora_rank": 24}, ["q_a_proj", "q_b_proj", *LATENT]),
        ("deepseek_v3", {"q_lora_rank": None}, ["q_proj", *LATENT]),
        ("glm5", {}, ["q_a_proj", "wq_b", "wk"]),
    ],
)
def test_fused_and_reordered_projections(tmp_path, family, config, targets):
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=None, **config)
    base = Reference(folder, 1e-3)
    tuned = Tuned(base, tmp_path / "adapter", dict(r=4, target_modules=targets))
    with open_engine(folder, **SETTINGS) as engine:
        assert_mixed_batch(engine, [base, tuned], lengths=(20,))


@pytest.mark.parametrize("family", ["qwen3_next", "granite4_h"])
def test_a_hybrid_matches_its_merged_weights(tmp_path, family):
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=None)
    base = Reference(folder, 1e-3)
    layers = r".*\.(in_proj\w*|(out|q)_proj|shared_expert\.\w+_proj|shared_mlp\.\w+_linear)"
    with open_engine(folder, **SETTINGS) as engine:
        assert_mixed_batch(engine, [base, Merged(base, tmp_path / "a", layers)], lengths=(20,))


def test_an_adapter_of_a_vision_language_model(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "qwen3_5", tokenizer=None)
    base = Reference(folder, 1e-3)
    config = dict(r=4, target_modules=["in_proj_qkv", "in_proj_b"], alpha_pattern={"in_proj_b": 3})
    tuned = Tuned(base, tmp_path / "adapter", config)
    tensors = load_file(file := tuned.folder / WEIGHTS_FILE)
    save_file({k.replace(".layers", ".language_model.layers"): v for k, v in tensors.items()}, file)
    with open_engine(folder, **SETTINGS) as engine:
        assert_mixed_batch(engine, [tuned], lengths=(20,))


def test_over_quantized_weights(tmp_path):
    quantized_checkpoint(tmp_path / "packed", tmp_path / "twin", "qwen2", awq())
    base = Reference(tmp_path / "twin", 1e-3)
    with open_engine(tmp_path / "packed", **SETTINGS) as engine:
        assert_mixed_batch(engine, [base, Tuned(base, tmp_path / "a", WIDE)], lengths=(20,))


def test_a_busy_adapter_cannot_keep_another_from_the_only_slot(folder, tuned):
    busy, other = (job_for(each, [1, 2, 3], 6) for each in tuned[:2])
    paths = tuple(str(each.folder) for each in tuned[:2])
    names = tuple(f"{each.folder.name}={path}" for each, path in zip(tuned, paths, strict=False))
    with open_engine(folder, **SETTINGS, max_loras_per_batch=1, lora_paths=names) as engine:
        answers = [Answer() for _ in range(24)]
        for number in range(len(answers)):  # requests overlap, so the slot is never idle by chance
            engine.submit("gateway", number, other if number == 3 else busy)
            for output in engine.step().values():
                apply_output(answers, output)
    assert answers[3].end.reason is Finish.LENGTH
    tuned[1].assert_greedy([1, 2, 3], answers[3])
    assert answers[4].tokens and answers[4].tokens == answers[0].tokens[: len(answers[4].tokens)]


def test_the_least_recently_used_leaves_and_needs_its_files_again(folder, tuned, tmp_path):
    adapters = [identify(str(n), str(copy_of(tuned[n], tmp_path / str(n))))[0] for n in range(3)]
    with open_engine(folder, **SETTINGS, max_loras_per_batch=2, max_loaded_loras=1) as engine:
        for n in (0, 1, 0, 2):
            answer_with(engine, adapters[n])
        shutil.rmtree(tmp_path)
        kept, evicted, last = (answer_with(engine, adapter) for adapter in adapters)
    assert len(kept.tokens) == len(last.tokens) == 8
    assert "'1' cannot be served: on a worker, its folder has no" in evicted.end.message


def test_a_preloaded_adapter_can_be_loaded_again_from_where_it_has_moved(folder, tuned, tmp_path):
    old = copy_of(tuned[0], tmp_path / "old")
    sizes = {"max_loras_per_batch": 1, "max_loaded_loras": 1}
    with open_engine(folder, **SETTINGS, **sizes, lora_paths=(f"a={old}",)) as engine:
        answer_with(engine, identify("b", str(tuned[1].folder))[0])  # which evicts it
        moved = identify("a", str(old.rename(tmp_path / "new")))[0]
        assert answer_with(engine, moved).end.reason is Finish.LENGTH


def test_any_order_of_arrivals_and_aborts_frees_every_slot(folder, base, tuned):
    rng, models = random.Random(0), [base, *tuned]
    jobs = [job_for(each, [5, 6, 7], 5) for each in models]
    with open_engine(folder, **SETTINGS, max_loras_per_batch=2, max_loaded_loras=1) as engine:
        expected = [generate(engine, [each])[0].tokens for each in jobs]
        chosen, answers, aborted = [], [], set()
        while len(chosen) < 120 or not engine.idle:
            if len(chosen) < 120 and rng.random() < 0.6:
                chosen.append(rng.randrange(len(jobs)))
                answers.append(Answer())
                engine.submit("gateway", len(chosen) - 1, jobs[chosen[-1]])
                if rng.random() < 0.3:
                    aborted.add(number := max(len(chosen) - rng.randint(1, 4), 0))
                    engine.abort("gateway", number)
            for output in engine.step().values():
                apply_output(answers, output)
    for number, (kind, answer) in enumerate(zip(chosen, answers, strict=True)):
        assert answer.tokens == expected[kind][: len(answer.tokens) if number in aborted else 5]


def test_new_files_under_an_old_name_are_another_adapter(engine, tuned, tmp_path):
    prompt = tuned[0].prompt(40, "renewed")
    old, unread = (identify(name, str(copy_of(tuned[0], tmp_path)))[0] for name in "ab")
    answer_with(engine, old, prompt)
    new = identify("a", str(copy_of(tuned[1], tmp_path)))[0]

    renewed = answer_with(engine, new, prompt)
    assert renewed.cached_tokens == 0
    tuned[1].assert_greedy(prompt, renewed)
    tuned[0].assert_greedy(prompt, answer_with(engine, old, prompt))
    assert "files have changed" in answer_with(engine, unread).end.message


def pair(layer, rank, outputs, inputs):
    a, b = torch.ones(rank, inputs), torch.ones(outputs, rank)
    return {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("rank", "tensors", "cause"),
    [
        (8, {}, "no tensors"),
        (8, pair("base_model.model.lm_head", 8, 512, 64), "adapts lm_head"),
        (8, pair("model.layers.0.mlp.experts.1.up_proj", 8, 128, 64), "experts.1.up_proj"),
        (8, {"model.embed_tokens.lora_embedding_A": torch.ones(8, 512)}, "lora_embedding_A"),
        (8, pair(Q, 8, 64, 96), "another model"),
        (8, pair(Q, 4, 64, 64), "of the rank 8"),
        (8, {f"{Q}.lora_A.weight": torch.ones(8, 64)}, "lacks a lora_A and a lora_B"),
        (33, pair(Q, 33, 64, 64), "--max-lora-rank is 32"),
        (8, {name: t * torch.nan for name, t in pair(Q, 8, 64, 64).items()}, "not finite"),
        (8, {name: t.int() for name, t in pair(Q, 8, 64, 64).items()}, "BF16, F16, F32"),
        (8, b"version https://git-lfs", "Git LFS"),
        (8, b"", "not a whole one"),
    ],
)
def test_what_does_not_fit_is_refused_alone(engine, base, tmp_path, rank, tensors, cause):
    (tmp_path / CONFIG_FILE).write_text(json.dumps({"r": rank}))
    if isinstance(tensors, bytes):
        (tmp_path / WEIGHTS_FILE).write_bytes(tensors)
    else:
        save_file(tensors, tmp_path / WEIGHTS_FILE)
    bad = replace(job([1, 2]), adapter=identify("bad", str(tmp_path))[0])
    refused, beside = generate(engine, [bad, job([1, 2])])
    assert refused.end.reason is Refusal.UNABLE and cause in refused.end.message
    assert len(beside.tokens) == 8


def test_a_misfit_stops_the_start_but_lost_files_do_not_stop_a_restart(folder, tuned, tmp_path):
    settings = Settings(lora=LoraSettings(lora_paths=(f"a={copy_of(tuned[1], tmp_path)}",)))
    launch = WorkerLaunch(settings, str(folder), 0, "", preloaded=preload(settings))
    assert launch.preloaded.max_rank == 32
    tensors = load_file(tuned[1].folder / WEIGHTS_FILE)
    save_file(tensors | pair("model.layers.9.mlp.up_proj", 20, 128, 64), tmp_path / WEIGHTS_FILE)
    with torch.inference_mode():
        assert build_rank(launch, Group.single()).features
        with pytest.raises(StartupError, match=r"'a' cannot be served: it adapts model\.layers\.9"):
            build_rank(replace(launch, preloaded=None), Group.single())


def test_any_padding_of_a_step_is_within_its_segments():
    rng = np.random.default_rng(0)
    for _ in range(300):
        slots, count = rng.integers(1, 12), rng.choice([1, 2, 9, 33, 200])
        token_slots = rng.integers(slots + rng.integers(2), size=count, dtype=np.int32)
        padded = count + rng.choice([0, 1, 31, 127])
        table = segment_table(token_slots, slots, 327)[: most_segments(padded, slots)]
        segment, place = np.nonzero(table[:, 1:] < padded)
        found = sorted(zip(table[segment, 1 + place], table[segment, 0], strict=True))
        assert found == list(enumerate([*token_slots, *[slots] * (padded - count)]))
