"""Pipeline stages on real ranks, against transformers."""

import json
from itertools import chain

import pytest

from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.engine import settings_of
from tests.harness.offload_cases import CACHE_TOKENS
from tests.harness.ranks import run_ranks
from tests.harness.reference import CPU
from tests.harness.tokenizer import write_byte_tokenizer
from tests.harness.vision_checkpoints import VISION_FAMILIES, tiny_vision_checkpoint
from tests.workers.parallel import stage_rank
from trunkline.shared.child import StartupError
from trunkline.workers.checks import check_settings
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.stages import Stage

FOUR = dict(num_hidden_layers=4)
CHUNKED = dict(max_total_tokens=1024, chunked_prefill_size=23, max_running_requests=4)
CROWDED = CHUNKED | dict(max_total_tokens=208)
OFFLOAD = dict(max_total_tokens=CACHE_TOKENS, enable_hierarchical_cache=True, hicache_ratio=8)
SEEING = dict(chunked_prefill_size=40, max_total_tokens=2048)
# By family and a word: its config, the case, how many stages the four ranks make, and settings.
USUAL = {
    "llama-seeds": (FOUR, "seeds_and_grammars", 4, CHUNKED | dict(overlap=True)),
    "deepseek_v3-latent": ({}, "uneven", 2, CHUNKED | dict(ep_size=2)),
    # Each stage has one kind of layer. Of Nemotron's, two have no cache at all.
    "gemma3-windows": ({}, "uneven", 2, CHUNKED),
    "nemotron_h-hybrid": ({}, "uneven", 4, CHUNKED),
    "qwen2-adapters": (FOUR, "adapters", 4, dict(enable_lora=True, max_lora_rank=8)),
    "qwen3-update": (FOUR | dict(tie_word_embeddings=True), "update_and_sleep", 4, {}),
}
MORE = {
    "llama-sampling": (FOUR, "sampling", 4, dict(chunked_prefill_size=100, overlap=True)),
    "nemotron_h-4": ({}, "crowded", 4, CROWDED),
    **{f"{name}-2": ({}, "uneven", 2, CHUNKED) for name in FAMILIES if name != "gemma4"},
    "granite4_h-2": ({}, "uneven", 2, CHUNKED | dict(max_total_tokens=8192)),  # large snapshots
    **{f"{name}-images": ({}, "images", 2, SEEING) for name in VISION_FAMILIES if name != "gemma4"},
    "llama-offload": (FOUR, "offload", 4, OFFLOAD),
    "llama-seeds2": (FOUR, "seeds_and_grammars", 2, CROWDED),
    "qwen3_5-offload": ({}, "crowded", 2, CROWDED | OFFLOAD | dict(max_total_tokens=208)),
    "gemma3-uneven": (dict(num_hidden_layers=13, sliding_window_pattern=6), "crowded", 4, CROWDED),
    "gemma4-shared": (
        dict(num_hidden_layers=6, sliding_window_pattern=2, hidden_size_per_layer_input=0),
        *("crowded", 2, CROWDED),
    ),
}


def run_cases(folder, cases):
    """What each rank saw of each, once all have answered as transformers does."""
    tokenizer = write_byte_tokenizer(folder)
    for name, (config, case, *_) in cases.items():
        family, options = name.partition("-")[0], dict(tokenizer=tokenizer, **config)
        if case == "images":
            tiny_vision_checkpoint(folder / name, family)
        else:
            tiny_checkpoint(folder / name, family, **options)
        if case == "update_and_sleep":
            tiny_checkpoint(folder / name / "updated", family, seed=1, **options)
    (folder / "cases.json").write_text(json.dumps({name: cases[name][1:] for name in cases}))
    first, *others = ranks = run_ranks(stage_rank, stage_rank.RANKS, folder)
    failures = [f"{name}: {seen['failure']}" for name, seen in first.items() if seen["failure"]]
    assert not failures, "\n".join(failures)
    assert all(other[name]["limits"] == first[name]["limits"] for other in others for name in cases)
    return ranks


def test_stages_answer_as_transformers_does_and_hold_only_their_own(tmp_path):
    ranks = run_cases(tmp_path, USUAL)
    weights, layers = zip(*(rank["llama-seeds"]["held"] for rank in ranks), strict=True)
    config = json.loads((tmp_path / "llama-seeds" / "config.json").read_text())
    layer, rope = 64 * (64 + 32 + 32 + 64 + 3 * 128) + 2 * 64, 8192 * 16
    ends = [2 * config["vocab_size"] * 64, 0, 0, 64]  # the embedding and head; the last norm
    assert [*weights] == [4 * (layer + rope + end) for end in ends]
    assert layers == (1, 1, 1, 1)


@pytest.mark.parametrize("part", range(8))
def test_every_family_and_feature(sweep, tmp_path, part):
    run_cases(tmp_path, dict([*MORE.items()][part::8]))


def load(folder, stage, **values):
    settings = settings_of(folder, **values).model
    return load_model(folder, settings, CPU, PlainKernels(), Group.single(), stage=stage)


@pytest.mark.parametrize(
    ("depth", "stages", "period", "sizes"),
    [
        (61, 4, 1, [15, 15, 15, 16]),
        (5, 5, 1, [1] * 5),
        (78, 3, 4, [24, 28, 26]),
        (9, 3, 4, [4, 4, 1]),
    ],
)
def test_layers_are_divided_as_evenly_as_the_model_allows(depth, stages, period, sizes):
    shares = [Stage(n, stages).layers(depth, lambda at: at % period == 0) for n in range(stages)]
    assert [*map(len, shares)] == sizes
    assert [*chain(*shares)] == [*range(depth)]


@pytest.mark.parametrize(
    ("family", "stages", "values", "message"),
    [
        ("llama", 3, {}, "2 layers make at most 2 stage"),
        ("glm5", 3, {}, "4 layers make at most 2 stage.*read what earlier ones computed"),
        ("gemma4", 2, {}, "at most 1 stage"),
        ("llama", 2, {"model_impl": "transformers"}, "--pp-size does not work through transf"),
    ],
)
def test_a_model_that_cannot_be_divided_is_refused(tmp_path, family, stages, values, message):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=None)
    with pytest.raises(StartupError, match=message):
        load(folder, Stage(0, stages), **values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("speculative_algorithm", "NGRAM"),
        ("enable_return_routed_experts", True),
        ("enable_deterministic_inference", True),
    ],
)
def test_a_feature_that_needs_one_stage_is_refused(name, value):
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} does not work with --pp"):
        check_settings(settings_of("model", pp_size=2, **{name: value}), None)
