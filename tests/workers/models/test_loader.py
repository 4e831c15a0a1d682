"""Odd checkpoints load as transformers loads them, and broken ones are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from shared.child import StartupError
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.reference import assert_matches_reference, load, scheduled_logits, sequences

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def edit_weights(folder, edit):
    file = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(weights)
    save_file(weights, file, metadata={"format": "pt"})


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        (
            "llama",
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel.*LlamaForCausalLM.*Qwen3",
        ),
        ("llama", {"architectures": None}, "not named.*LlamaForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "gelu.*hidden_act"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("llama", {"head_dim": 15}, "head_dim must be even"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "mrope.*rope_type"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "missing.*factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "differ by layer"),
        ("llama", {"intermediate_size": 96}, r"down_proj.weight has shape \[64, 128\].*\[64, 96\]"),
        ("llama", {"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "no use for, such as model.layers.1"),
        ("llama", {"attention_bias": True}, "no tensor .*q_proj.bias"),
        ("qwen2", {"architectures": ["LlamaForCausalLM"]}, "no use for, such as .*k_proj.bias"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types lists 1 of 2"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention.*layer_types"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("granite4", {"layer_types": None}, "Mamba"),
        ("granite4", {"num_local_experts": 4}, "experts"),
        ("gpt_oss", {"num_local_experts": 4}, r"router.weight has shape \[8, 64\]"),
        ("mixtral", {"num_experts_per_tok": 5}, "needs 5 experts, but may choose from 4"),
        ("qwen3_moe", {"moe_intermediate_size": 16}, "experts.0.gate_proj.weight has shape"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "noaux_tc.*topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"n_group": 3}, "16 experts cannot be chosen from the best 2 of 3"),
        ("deepseek_v3", {"n_group": 16}, "16 experts cannot be chosen"),
        ("deepseek_v3", {"topk_group": 5}, "best 5 of 4"),
        ("deepseek_v3", {"num_experts_per_tok": 9}, "needs 9 experts, but may choose from 8"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "no use for, such as model.layers.2"),
        ("longcat_flash", {"zero_expert_type": "copy"}, "copy.*zero_expert_type"),
        ("longcat_flash", {"mla_scale_kv_lora": False}, "mla_scale_kv_lora"),
    ],
)
def test_an_unsupported_config_is_refused(tmp_path, family, fields, message):
    edit_config(tiny_checkpoint(tmp_path, family, tokenizer=None), **fields)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_a_broken_config_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=r"config\.json"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(UP), f"no tensor {UP}"),
        (lambda weights: weights.pop(HEAD), f"no tensor {HEAD}"),
        (lambda weights: weights.update({UP: weights[UP].T.contiguous()}), f"{UP} has shape"),
        (lambda weights: weights.update({UP: weights[UP].to(torch.float8_e4m3fn)}), "Quantized"),
    ],
)
def test_a_wrong_tensor_is_refused(tmp_path, edit, message):
    edit_weights(tiny_checkpoint(tmp_path, tokenizer=None), edit)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: weights.update({HEAD: weights[EMBEDDING].clone()}),
        lambda weights: weights.update({HEAD: weights[EMBEDDING].flip(0)}),
        lambda weights: weights.update({HEAD: weights.pop(EMBEDDING)}),
    ],
    ids=["both", "both and different", "head alone"],
)
def test_a_tied_head_is_read_however_it_was_stored(tmp_path, edit):
    edit_weights(tiny_checkpoint(tmp_path, tokenizer=None, tie_word_embeddings=True), edit)
    assert_matches_reference(tmp_path)


def test_harmless_extras_change_nothing(tmp_path):
    tokens = sequences(512)
    expected = scheduled_logits(load(tiny_checkpoint(tmp_path, tokenizer=None)), tokens)
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_weights(tmp_path, lambda weights: weights.update(frequencies))
    edit_config(tmp_path, limit=float("inf"), hidden_size=64.0, rope_scaling=None, head_dim=None)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    with torch.inference_mode():
        model = load(tmp_path)
    assert scheduled_logits(model, tokens)[2].equal(expected[2])


@pytest.mark.parametrize(
    ("family", "name"),
    [("deepseek_v3", "model.layers.3.eh_proj.weight"), ("longcat_flash", "model.mtp.norm.weight")],
)
def test_layers_that_predict_further_tokens_are_ignored(tmp_path, family, name):
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    edit_weights(tmp_path, lambda weights: weights.update({name: torch.ones(8)}))
    assert len(load(tmp_path).attention_layers) == (3 if family == "deepseek_v3" else 4)


@pytest.mark.parametrize("family", ["gpt_oss", "granite_moe"])
def test_an_expert_larger_than_a_read_buffer_arrives_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr("workers.layers.weights._BLOCK_BYTES", 7168)
    assert_matches_reference(tiny_checkpoint(tmp_path, family, tokenizer=None))


def test_a_tensor_larger_than_a_read_buffer_arrives_whole(tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=None, vocab_size=70_001)
    logits = load(tmp_path).logits(torch.eye(64))
    assert logits.T.equal(load_file(tmp_path / "model.safetensors")[HEAD])
