"""Through transformers' code a model answers as transformers does, or is refused at start."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from bench.architectures import compare, judge
from bench.shrunk import shrunk_config, write_shrunk
from tests.harness.adapters import Merged, assert_mixed_batch
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.quantized import awq, quantized_checkpoint
from tests.harness.ranks import run_ranks
from tests.harness.reference import BRIEF, CPU, load, reference_logits, scheduled_logits, sequences
from tests.harness.weights import refill
from tests.workers.models import generic_rank
from tests.workers.models.test_loader import edit_config, edit_weights
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models import loader
from trunkline.workers.models.decoder import Model
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

FORCED = {"model_impl": "transformers"}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}


def config_alone(folder, model_type, **fields):
    config = shrunk_config(transformers.CONFIG_MAPPING[model_type], **fields)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return folder


def assert_same_logits(model, folder):
    tokens = sequences(model.vocab_size, BRIEF)
    keys, positions, logits = scheduled_logits(model, tokens)
    expected = reference_logits(folder, tokens)[keys, positions]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt2",  # learned positions, transposed weights, a tied head
        "cohere2",  # windows, RoPE in pairs, scaled logits
        "minicpm3",  # V heads of another size
        "granitemoe_swa",  # sinks, and experts under other names
        "qwen2_moe",  # experts stored one by one
    ],
)
def test_an_architecture_has_the_greedy_text_of_transformers(tmp_path, model_type):
    assert judge(model_type, tmp_path)[2:] == ("same", "")


@pytest.mark.parametrize(
    ("model_type", "fields", "fused"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("stablelm", {"use_qkv_bias": True}, True),  # it rotates a part of each head
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, True),
        ("olmo", {"clip_qkv": 1.5}, False),
        ("olmo", {"clip_qkv": 100.0}, False),  # which usual activations would never show
    ],
)
def test_only_a_plain_attention_is_fused(tmp_path, model_type, fields, fused):
    model = load(write_shrunk(model_type, tmp_path, **fields), **FORCED)
    assert [layer.rope is not None for layer in model.attention_layers] == [fused] * 4
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("vaultgemma", {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 1.0}),
        ("olmoe", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_soft_caps_and_gelu_experts(tmp_path, model_type, fields):
    folder = write_shrunk(model_type, tmp_path, num_hidden_layers=2, **fields)
    assert compare(folder, Reference(folder, 0, attn_implementation="eager").model) == ""


def test_the_comparison_notices_another_model(tmp_path):
    other = write_shrunk("gpt2", tmp_path / "other", scale_attn_weights=False)
    assert compare(write_shrunk("gpt2", tmp_path), Reference(other, 0).model)


@pytest.mark.parametrize(
    ("model_type", "fields", "settings", "reason"),
    [
        ("bloom", {}, {}, "none of its layers uses transformers' attention interface"),
        ("falcon", {"alibi": True}, {}, "FalconForCausalLM, which cannot run"),
        ("bart", {}, {}, "takes positions from a token's place"),
        ("roberta", {}, {}, "another result on our attention and positions"),
        ("bert", {"is_decoder": False}, {}, "a token sees those after it"),
        ("olmo", {"is_causal": False}, {}, "a token sees those after it"),
        ("jamba", {}, {}, "conv1d is a convolution"),
        ("minimax", {}, {}, "tokens affect each other outside its attention"),
        ("deepseek_v32", {}, FORCED, "gives its attention `indices`"),
        ("olmoe", {"hidden_act": "relu"}, {}, "are not plain SwiGLU"),
        ("phimoe", {}, {}, "as no CUDA graph can"),
        ("llama4_text", {"moe_layers": [], "attention_chunk_size": 64}, FORCED, "one chunk"),
        (
            "llama4_text",  # its temperature follows the cache's length, from the 400th token on
            {"moe_layers": [], "floor_scale": 400},
            FORCED,
            "takes positions from a token's place",
        ),
        ("gpt2", {}, {"context_length": 513}, "positions end at 512"),
        ("olmo", {"rope_parameters": LONGROPE}, {"context_length": 129}, "RoPE changes.* at 128"),
        ("gpt2", {}, {"model_impl": "native"}, "GPT2LMHeadModel, and the native ones are"),
        ("olmoe", {}, {"tp_size": 2, "ep_size": 2}, "expert parallelism"),
        ("olmoe", {}, {"quantization": "fp8"}, "quantization covers plain linear layers"),
    ],
)
def test_what_would_be_wrong_is_refused(
    tmp_path, monkeypatch, model_type, fields, settings, reason
):
    monkeypatch.setattr(loader, "FAMILIES", {})  # or a native one would take over
    with pytest.raises(StartupError, match=reason):
        load(config_alone(tmp_path, model_type, **fields), load_format="dummy", **settings)


@pytest.mark.parametrize(
    ("model_type", "ranks", "reason"),
    [("ctrl", 2, "no plan for tensor parallelism"), ("cohere", 4, "must at least divide its KV")],
)
def test_ranks_need_a_plan_that_works(tmp_path, model_type, ranks, reason):
    config_alone(tmp_path, model_type)
    with pytest.raises(StartupError, match=reason):
        load(tmp_path, Group(0, ranks, CPU, ()), load_format="dummy", tp_size=ranks)


def test_two_ranks_have_the_logits_of_transformers(tmp_path):
    names = "cohere", "olmoe"  # divided heads and a fused MLP; gathered heads and experts
    for name in names:
        write_shrunk(name, tmp_path / "models" / name, num_hidden_layers=1)
    for seen in run_ranks(generic_rank, 2, tmp_path, 1):
        for name in names:
            keys, positions, logits = seen[name, 1]
            expected = reference_logits(tmp_path / "models" / name, sequences(256))
            torch.testing.assert_close(logits, expected[keys, positions], atol=1e-4, rtol=0)


def test_a_checkpoints_own_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(write_shrunk("gpt2", tmp_path), auto_map=own)
    assert load(tmp_path).vocab_size == 256
    edit_config(tmp_path, model_type="own", architectures=["OwnForCausalLM"])
    with pytest.raises(StartupError, match="own code never runs"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_or_unused_tensor_is_refused(tmp_path):
    write_shrunk("qwen2_moe", tmp_path, num_hidden_layers=1)
    edit_weights(tmp_path, lambda weights: weights.update({"model.extra": torch.ones(2)}))
    with pytest.raises(StartupError, match=r"no use for, such as model\.extra"):
        load(tmp_path)
    edit_weights(tmp_path, lambda each: each.pop("model.layers.0.mlp.experts.3.down_proj.weight"))
    with pytest.raises(StartupError, match=r"down_proj has shape \[7, "):
        load(tmp_path)


def test_dummy_weights_are_refilled_in_place(tmp_path):
    write_shrunk("qwen2_moe", tmp_path, num_hidden_layers=1)
    settings = ModelSettings(load_format="dummy")
    model, _, parameters, _ = load_model(tmp_path, settings, CPU, PlainKernels(), Group.single())
    assert 0.3 < scheduled_logits(model, sequences(256, BRIEF))[2].std() < 3
    refill(parameters, tmp_path)
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt_oss", {}), ("mixtral", {"quantization": "fp8"})],
)
def test_a_native_family_that_cannot_be_forced_stays_native(tmp_path, caplog, family, settings):
    model = load(tiny_checkpoint(tmp_path, family, tokenizer=None), **FORCED, **settings)
    assert isinstance(model, Model) and "--model-impl transformers is ignored" in caplog.text


def test_a_quantized_checkpoint_equals_its_dequantized_twin(tmp_path):
    quantized_checkpoint(tmp_path / "awq", tmp_path / "twin", "qwen2", awq())
    assert_same_logits(load(tmp_path / "awq", **FORCED), tmp_path / "twin")


def test_adapters_and_drafts_work(tmp_path):
    folder = write_shrunk("cohere", tmp_path / "model", num_hidden_layers=2)
    base = Reference(folder, 1e-3)
    tuned = Merged(base, tmp_path / "adapter", r".*\.(q|o|up|down)_proj")
    drafts = {"speculative_algorithm": "NGRAM", "max_total_tokens": 1024}
    with open_engine(folder, enable_lora=True, **drafts) as engine:
        assert_mixed_batch(engine, [base, tuned], lengths=(20,))
        (answer,) = generate(engine, [job(prompt := [5, 6, 7] * 6, 12, logprobs=1)])
    base.assert_greedy(prompt, answer)
    with (
        pytest.raises(StartupError, match="NEXTN does not work through transformers' code"),
        open_engine(folder, speculative_algorithm="NEXTN"),
    ):
        pass


def test_a_native_model_does_not_import_transformers(tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=None)
    code = f"""
import sys
from tests.harness.engine import open_engine
with open_engine({json.dumps(str(tmp_path))}, max_total_tokens=64):
    sys.exit("transformers" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
