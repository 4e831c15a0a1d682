"""Each family's logits equal transformers', through chunking, a prefix hit and a preemption."""

import json

import pytest
import tokenizers
import torch
import transformers
from msgspec import NODEFAULT

from tests.harness.checkpoints import FAMILIES, TOKENIZERS, tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.reference import (
    BRIEF,
    assert_matches_reference,
    load,
    scheduled_logits,
    sequences,
)
from tests.harness.sparse_checkpoints import YARN
from tests.harness.weights import contents, load_as_on_a_gpu
from trunkline.shared.checkpoint import resolve
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.models import registry

ALTERNATING = ["sliding_attention", "full_attention"]
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
VARIANTS = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-narrow-heads": {"head_dim": 8, "hidden_size": 64},
    "llama-one-kv-head": {"num_key_value_heads": 1},
    "llama-no-grouping": {"num_key_value_heads": 4},
    "llama-stored-bfloat16": {"dtype": "bfloat16", "mlp_bias": True, "tie_word_embeddings": True},
    "llama-stored-float16": {"dtype": "float16"},
    "mistral-no-window": {"sliding_window": None},
    "mistral-alternating": {
        "architectures": ["MinistralForCausalLM"],
        "model_type": "ministral",
        "layer_types": ALTERNATING,
        "head_dim": 16,
    },
    "qwen2-window-off": {"sliding_window": 20, "max_window_layers": 0},
    "qwen2-upper-window": {**WINDOW, "max_window_layers": 1},
    "qwen3-listed-window": {**WINDOW, "layer_types": ALTERNATING},
    "qwen3-biases": {"attention_bias": True, "rms_norm_eps": 0.1},
    "smollm3-listed-nope": {"no_rope_layers": [0, 1]},
    "smollm3-window": WINDOW,
    "smollm3-listed-window": {**WINDOW, "layer_types": ALTERNATING},
    "granite-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granite-large-eps": {"rms_norm_eps": 0.1},
    "granite4-nope": {"position_embedding_type": "nope"},
    "qwen3_5-listed-layers": {
        "layer_types": ["full_attention", "linear_attention", "full_attention"],
        "attention_bias": True,
        "linear_conv_kernel_dim": 2,
        "partial_rotary_factor": 0.75,
        "rms_norm_eps": 0.1,
    },
    "qwen3_next-a-dense-layer-and-one-key-head": {
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "linear_num_key_heads": 1,
    },
    "nemotron_h-listed-layers": {
        "layers_block_type": ["attention", "moe", "moe", "mamba"],
        "moe_latent_size": None,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "use_bias": True,
        "use_conv_bias": False,
        "time_step_limit": [0.3, 0.9],
        "layer_norm_epsilon": 0.1,
    },
    "granite4_h-dense": {
        "num_local_experts": 0,
        "mamba_proj_bias": True,
        "mamba_d_conv": 3,
        "time_step_limit": [0.3, float("inf")],
        "rms_norm_eps": 0.1,
    },
    "lfm2-biases": {
        "conv_bias": True,
        "conv_L_cache": 4,
        "block_auto_adjust_ff_dim": False,
        "norm_eps": 0.1,
        "tie_word_embeddings": True,
    },
    "lfm2_moe-raw-scores": {"use_expert_bias": False, "norm_topk_prob": False},
    "mixtral-window": {"sliding_window": 20, "head_dim": 8, "hidden_size": 64},
    "qwen3_moe-dense-layers": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "qwen3_moe-raw-scores-and-window": {**WINDOW, "norm_topk_prob": False},
    "deepseek_v2-lite": {"q_lora_rank": None, "topk_method": "greedy"},
    "deepseek_v3-biases": {"attention_bias": True, "rms_norm_eps": 0.1, "n_shared_experts": 2},
    "deepseek_v3-plain": {
        "rope_interleave": False,
        "rope_scaling": None,
        "norm_topk_prob": False,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v32-longer-choice": {"index_topk": 50, "attention_bias": True, "rms_norm_eps": 0.1},
    "glm5-listed": {"indexer_types": ["full", "full", "shared", "shared"]},
    "glm5-pattern": {"index_topk_pattern": "FSSF"},
    "longcat_flash-yarn": {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}},
    "longcat_flash-no-zero-experts": {"zero_expert_num": 0, "rms_norm_eps": 0.1},
    "phi3-plain": {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": None},
    "glm4_moe-plain": {"attention_bias": False, "use_qk_norm": False, "n_group": 2},
    "llama4-maverick": {"interleave_moe_layer_step": 2, "use_qk_norm": False},
    "llama4-two-choices-and-yarn": {
        "num_experts_per_tok": 2,
        "no_rope_layers": [0, 1],
        "attn_temperature_tuning": False,
        "attention_bias": True,
        "rope_scaling": YARN,
    },
    "gemma2-tied": {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.1},
    "gemma3-listed-window": {"layer_types": ALTERNATING[::-1], "rope_scaling": None},
    "gemma4-keys-as-values": {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "attention_bias": True,
        "rms_norm_eps": 0.1,
    },
    "gpt_oss-listed-window": {"layer_types": ALTERNATING[::-1], "swiglu_alpha": 0.8},
    "gpt_oss-default-rope": {"rope_scaling": None, "max_position_embeddings": 131_072},
}


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_logits_match_transformers(tmp_path, name):
    family = name.partition("-")[0]
    tiny_checkpoint(tmp_path, family, tokenizer=None, **VARIANTS.get(name, {}))
    assert_matches_reference(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_resaved_by_transformers_in_shards(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family, tokenizer=None, rope_theta=777.0)
    saved = tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(
        saved, max_shard_size="100KB"
    )
    assert len(list(saved.glob("*.safetensors"))) > 2
    config = json.loads((saved / "config.json").read_text())
    assert family.startswith(("nemotron_h", "gemma4")) or "rope_theta" not in config
    assert_matches_reference(saved, length=BRIEF)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "lfm2_moe", "glm4_moe"])
def test_experts_may_be_stacked(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family, tokenizer=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in index_tensors(tmp_path / "saved"))
    ours, stacked = (load_as_on_a_gpu(each).model for each in (source, tmp_path / "saved"))
    assert contents(stacked) == contents(ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers(family):
    theirs = transformers.AutoConfig.for_model(FAMILIES[family]["model_type"])
    ours = registry.FAMILIES[FAMILIES[family]["architectures"][0]]
    fields = ours.__struct_fields__
    defaults = dict(zip(reversed(fields), reversed(ours.__struct_defaults__), strict=False))
    if family not in ("nemotron_h", "ministral3"):
        rope = theirs.rope_parameters.get("full_attention", theirs.rope_parameters)
        assert defaults["rope_theta"] == rope["rope_theta"]
    declared = type(theirs).__dataclass_fields__
    compared = {name for name in defaults if name in declared and not name.endswith("_size")}
    compared -= {name for name in compared if defaults[name] is NODEFAULT}
    assert len(compared) > 5
    assert {name: defaults[name] for name in compared} == {
        name: declared[name].default for name in compared
    }


@pytest.mark.parametrize(("dtype", "atol"), [("bfloat16", 0.25), ("float16", 0.03)])
@pytest.mark.parametrize("family", ["qwen3", "granite"])
def test_sixteen_bit_compute_stays_within_rounding(tmp_path, family, dtype, atol):
    tiny_checkpoint(tmp_path, family, tokenizer=None, dtype=dtype, head_dim=128)
    model = load(tmp_path, dtype=dtype)
    assert model.dtype == getattr(torch, dtype)
    assert_matches_reference(tmp_path, model, atol)


def test_granite_with_real_weights():
    folder = resolve(TOKENIZERS["granite"], None, weights=True)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompt = tokenizer.encode("The capital of France is Paris. The capital of Japan is").ids
    with open_engine(folder) as engine:
        [answer] = generate(engine, [job(prompt, 4, logprobs=20)])
    Reference(folder, tolerance=1e-3).assert_greedy(prompt, answer)
    assert tokenizer.decode(answer.tokens).startswith(" Tokyo")


def test_a_step_limit_beyond_float32_is_no_limit(tmp_path):
    def logits(most):
        tiny_checkpoint(tmp_path, "nemotron_h", tokenizer=None, time_step_limit=[0.0, most])
        model = load(tmp_path)
        return scheduled_logits(model, sequences(model.vocab_size, BRIEF))[2]

    assert logits(1e308).equal(logits(float("inf")))
