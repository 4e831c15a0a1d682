"""Each family's logits equal transformers', through chunking, a prefix hit and a preemption."""

import json

import pytest
import tokenizers
import torch
import transformers
from msgspec import NODEFAULT

from shared.checkpoint import resolve
from tests.harness.checkpoints import FAMILIES, TOKENIZERS, tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.reference import assert_matches_reference, load
from tests.harness.sparse_checkpoints import YARN
from workers.models import loader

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
    "longcat_flash-yarn": {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}},
    "longcat_flash-no-zero-experts": {"zero_expert_num": 0, "rms_norm_eps": 0.1},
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
    assert "rope_theta" not in json.loads((saved / "config.json").read_text())
    assert_matches_reference(saved)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers(family):
    theirs = transformers.AutoConfig.for_model(FAMILIES[family]["model_type"])
    ours = loader.FAMILIES[FAMILIES[family]["architectures"][0]]
    fields = ours.__struct_fields__
    defaults = dict(zip(reversed(fields), reversed(ours.__struct_defaults__), strict=False))
    assert defaults["rope_theta"] == theirs.rope_parameters["rope_theta"]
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
