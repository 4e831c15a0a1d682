"""Odd checkpoints load as transformers loads them, and broken ones are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.reference import assert_matches_reference, load, scheduled_logits, sequences
from trunkline.shared.child import StartupError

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
            "GPT2LMHeadModel.*type 'llama' is LlamaForCausalLM",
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
        ("granite4", {"layer_types": ["mamba", "attention"]}, "no tensor .*mamba.in_proj"),
        ("granite4", {"num_local_experts": 4}, "num_experts_per_tok chooses none"),
        ("granite4_h", {"mamba_n_groups": 2}, "3 recurrent heads cannot form 2 equal groups"),
        ("nemotron_h", {"hybrid_override_pattern": "MX*-"}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": ""}, "neither .* lists a layer"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "silu.*mlp_hidden_act"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias is not supported"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types lists 1 of 3"),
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
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim must be larger"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave"),
        ("glm5", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm5", {"index_topk_pattern": "SFFF"}, "first layer must have an indexer"),
        ("glm5", {"indexer_types": ["full"]}, "lists 1 of 4"),
        ("gemma2", {"hidden_activation": "silu"}, "silu.*hidden_activation"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4_moe", {"num_global_key_value_heads": 3}, "KV heads must divide"),
        ("gemma4_moe", {"top_k_experts": None}, "top_k_experts"),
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
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("longcat_flash", "model.mtp.norm.weight"),
        ("nemotron_h", "mtp.layers.0.enorm.weight"),
        ("qwen3_next", "mtp.fc.weight"),
    ],
)
def test_layers_that_predict_further_tokens_are_ignored(tmp_path, family, name):
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    edit_weights(tmp_path, lambda weights: weights.update({name: torch.ones(8)}))
    assert len(load(tmp_path).attention_layers) == {"deepseek_v3": 3, "longcat_flash": 4}.get(
        family, 1
    )


def test_weights_for_the_kv_of_a_layer_that_reads_anothers_are_ignored(tmp_path):
    extra = {"model.layers.2.self_attn.k_proj.weight": torch.ones(64, 64)}
    edit_weights(tiny_checkpoint(tmp_path, "gemma4", tokenizer=None), lambda x: x.update(extra))
    assert len(load(tmp_path).attention_layers) == 2


@pytest.mark.parametrize("family", ["gpt_oss", "granite_moe"])
def test_an_expert_larger_than_a_read_buffer_arrives_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr("trunkline.workers.weights.checkpoint._BLOCK_BYTES", 7168)
    assert_matches_reference(tiny_checkpoint(tmp_path, family, tokenizer=None))


def test_a_tensor_larger_than_a_read_buffer_arrives_whole(tmp_path):
    tiny_checkpoint(tmp_path, tokenizer=None, vocab_size=70_001)
    logits = load(tmp_path).logits(torch.eye(64))
    assert logits.T.equal(load_file(tmp_path / "model.safetensors")[HEAD])


def test_the_indexer_of_a_layer_that_reuses_a_choice_is_ignored(tmp_path):
    edit_config(tiny_checkpoint(tmp_path, "glm5", tokenizer=None), index_topk_pattern="FSSS")
    indexers = [each.indexer for each in load(tmp_path).attention_layers[:4]]
    assert [each is not None for each in indexers] == [True, False, False, False]
    assert any("layers.2.self_attn.indexer" in x for x in load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(("family", "context"), [("llama", 1_073_152), ("llama4", 1_048_576)])
def test_only_llama_4_has_a_default_context_below_its_positions(tmp_path, family, context):
    scaling = {"rope_type": "llama3", "factor": 128, "low_freq_factor": 1, "high_freq_factor": 4}
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    edit_config(tmp_path, max_position_embeddings=1_073_152, rope_scaling=scaling)
    assert load(tmp_path).context_length == context
