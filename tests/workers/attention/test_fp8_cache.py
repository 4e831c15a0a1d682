"""An FP8 cache against transformers with a cache that rounds, and the names of its scales."""

import pytest
import torch

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.quantized import describe
from tests.harness.reference import CPU, load
from tests.workers.models.test_loader import edit_weights
from trunkline.shared.checkpoint import weights_fingerprint
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_rank
from trunkline.workers.parallel.group import Group

ATTENTION = "model.layers.0.self_attn"
SHAPE = dict(tokenizer=None, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
SIZES = dict(max_total_tokens=256, chunked_prefill_size=19)
# The small ones make E4M3 saturate, so that a scale that is lost or swapped shows.
K, V = torch.tensor([0.002, 0.3]), torch.tensor([1.7, 0.001])
BY_HEAD = {"k_scale": K.view(2, 1, 1), "v_scale": V.view(2, 1, 1)}


def with_scales(folder, scales, family="qwen3"):
    tiny_checkpoint(folder, family, **SHAPE)
    describe(folder, {"quant_method": "compressed-tensors", "format": "dense"})
    stored = {f"{ATTENTION}.{name}": scale.clone() for name, scale in scales.items()}
    edit_weights(folder, lambda tensors: tensors.update(stored))
    return folder


def reference_logprobs(folder, tokens, dtype, k_scale, v_scale):
    from transformers import AutoModelForCausalLM, DynamicCache

    def rounded(x, scale):
        scale, most = torch.as_tensor(scale).view(-1, 1, 1), torch.finfo(dtype).max
        return (x / scale).clamp(-most, most).to(dtype).float() * scale

    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **options):
            keys, values = rounded(keys, k_scale), rounded(values, v_scale)
            return super().update(keys, values, *others, **options)

        def update_compressed_states(self, keys, *others):  # an indexer's
            return super().update_compressed_states(rounded(keys, 1.0), *others)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), cache=Rounding(config=model.config)).logits
    return logits[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "setting", "dtype", "stored", "scales"),
    [
        ("qwen3", "fp8_e4m3", torch.float8_e4m3fn, BY_HEAD, (K, V)),
        ("gpt_oss", "fp8", torch.float8_e4m3fn, {}, (1.0, 1.0)),
        ("glm5", "fp8", torch.float8_e4m3fn, {}, (1.0, 1.0)),
        ("qwen3", "fp8_e5m2", torch.float8_e5m2, BY_HEAD, (K, V)),
        ("qwen3", "bf16", torch.bfloat16, BY_HEAD, (1.0, 1.0)),
        ("qwen3", "auto", torch.float32, BY_HEAD, (1.0, 1.0)),
    ],
)
def test_logprobs_are_those_of_a_cache_that_rounds(
    tmp_path, family, setting, dtype, stored, scales
):
    twin = tiny_checkpoint(tmp_path / "twin", family, **SHAPE)
    folder = with_scales(tmp_path / "model", stored, family)
    first = list(range(3, 48))
    second = [*first[:37], 1, 2]  # a hit that ends inside a page, which is then copied
    with open_engine(folder, kv_cache_dtype=setting, **SIZES) as engine:
        answers = [generate(engine, [job(prompt, 9, logprobs=0)])[0] for prompt in (first, second)]
    assert answers[1].cached_tokens >= 32
    for prompt, answer in zip((first, second), answers, strict=True):
        rows = reference_logprobs(twin, prompt + answer.tokens, dtype, *scales)[len(prompt) - 1 :]
        expected = [float(row[token]) for row, token in zip(rows, answer.tokens, strict=False)]
        assert [each.value for each in answer.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (BY_HEAD, [K[1], V[1]]),
        ({"k_scale": K[:1].bfloat16(), "v_scale": V[:1].bfloat16()}, [K[0], V[0]]),
        ({"k_proj.k_scale": K[0], "v_proj.v_scale": V[0]}, [K[0], V[0]]),
        ({"k_proj.output_scale": K[0], "v_proj.output_scale": V[0]}, [K[0], V[0]]),
        ({"kv_scale": V[0], "k_proj.output_scale": K[0]}, [V[0], V[0]]),
    ],
)
def test_a_rank_finds_its_scales_under_each_tools_names(tmp_path, stored, expected):
    model = load(with_scales(tmp_path, stored), Group(1, 2, CPU, ()), tp_size=2)
    scales = model.attention_layers[0].kv_scales
    torch.testing.assert_close(scales, torch.tensor(expected)[:, None], atol=0, rtol=0.005)


@pytest.mark.parametrize("scale", [torch.zeros(1), torch.tensor(torch.inf), torch.ones(3)])
def test_senseless_scales_are_refused_only_if_they_are_needed(tmp_path, scale):
    folder = with_scales(tmp_path, {"k_scale": scale, "v_scale": V})
    with open_engine(folder, **SIZES) as engine:
        assert len(generate(engine, [job([1, 2], 3)])[0].tokens) == 3
    with pytest.raises(StartupError, match=r"scales for layer 0 .* --kv-cache-dtype"):
        open_engine(folder, kv_cache_dtype="fp8", **SIZES).__enter__()


def test_the_same_memory_holds_twice_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("trunkline.workers.build.host_memory", lambda: 2**22)
    folder, pages = tiny_checkpoint(tmp_path, **SHAPE), {}
    for setting in ("auto", "fp8"):
        with open_engine(folder, dtype="bfloat16", kv_cache_dtype=setting) as engine:
            pages[setting] = engine.scheduler.limits.pages
    assert pages["fp8"] == 2 * pages["auto"]


def test_workers_that_round_differently_have_different_fingerprints(tmp_path):
    folder = str(tiny_checkpoint(tmp_path, **SHAPE))

    def fingerprint(cache, **model):
        groups = dict(engine=EngineSettings(kv_cache_dtype=cache), model=ModelSettings(**model))
        launch = WorkerLaunch(Settings(**groups), folder, 0, "")
        return build_rank(launch, Group.single()).identity.model

    assert fingerprint("auto") == weights_fingerprint(folder)
    assert fingerprint("fp8") == fingerprint("fp8_e4m3")
    caches = "auto", "fp8", "fp8_e5m2"
    prints = {fingerprint(cache, quantization=each) for cache in caches for each in (None, "fp8")}
    assert len(prints) == 6
