"""Tiny seeded checkpoints of every family, written without importing transformers."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.harness import gemma_checkpoints as gemma
from tests.harness import hybrid_checkpoints as hybrid
from tests.harness import sparse_checkpoints as sparse
from tests.harness.sparse_checkpoints import SPARSE, linear, mlp
from tests.harness.tokenizer import abridge_tokenizer

# On a busy machine torch's threads spin while they wait for each other, and tests of tiny models
# take tens of times longer.
torch.set_num_threads(1)

TOKENIZERS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-4.0-350m",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)

COMMON = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": None,
    "dtype": "float32",
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.7,
}
# Each has its distinctive features switched on.
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 24,
    },
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32},
    "smollm3": {
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
    },
    "granite": dict(architectures=["GraniteForCausalLM"], model_type="granite", **MULTIPLIERS),
    "granite4": dict(
        architectures=["GraniteMoeHybridForCausalLM"],
        model_type="granitemoehybrid",
        position_embedding_type="rope",
        shared_intermediate_size=96,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=1,
        **MULTIPLIERS,
    ),
    "ministral3": dict(
        architectures=["Ministral3ForCausalLM"],
        model_type="ministral3",
        head_dim=32,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.3,
        },
    ),
    "phi3": dict(
        architectures=["Phi3ForCausalLM"],
        model_type="phi3",
        partial_rotary_factor=0.75,
        sliding_window=40,
    ),
    "glm": dict(architectures=["GlmForCausalLM"], model_type="glm", head_dim=32),
    "glm4": dict(architectures=["Glm4ForCausalLM"], model_type="glm4", head_dim=32),
    **gemma.GEMMA,
    **SPARSE,
    "granite_moe": SPARSE["granite_moe"] | MULTIPLIERS,
    **hybrid.HYBRID,
    "granite4_h": hybrid.HYBRID["granite4_h"] | MULTIPLIERS,
}


def tiny_checkpoint(
    folder, family="llama", *, tokenizer="smollm2", abridged=False, seed=0, **config
) -> Path:
    """Write a random model. `config` overrides fields of config.json, `dtype` among them.

    `tokenizer` is a key of TOKENIZERS, a folder, or None for none at all. An `abridged` one makes
    steps and grammars several times quicker. With `head_dim`, the hidden size follows, since some
    families derive one from the other. In 16 bits, a sparse model's routers have no near ties.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {} if tokenizer is None else _copy_tokenizer(tokenizer, folder, abridged)
    if "head_dim" in config:
        heads = config.get("num_attention_heads", COMMON["num_attention_heads"])
        config.setdefault("hidden_size", heads * config["head_dim"])
    config = COMMON | FAMILIES[family] | vocabulary | config
    config["dtype"] = str(config["dtype"]).removeprefix("torch.")
    if family == "granite4":
        config.setdefault("layer_types", ["attention"] * config["num_hidden_layers"])
    if family == "phi3":
        _add_long_rope(config)
    gemma.settle(family, config)
    sparse.settle(family, config)
    hybrid.settle(family, config)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generation = {"eos_token_id": config["eos_token_id"]}
    (folder / "generation_config.json").write_text(json.dumps(generation))

    rng = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in _shapes(family, config).items():
        noise = torch.randn(shape, generator=rng)
        # Matrices keep activations and logits near unit size; norm weights scatter around 1.
        matrix = len(shape) > 1 and not name.endswith("bias")
        inputs = shape[-1] if name.endswith(".weight") or not matrix else shape[1]
        weights[name] = noise * inputs**-0.5 if matrix else 0.3 * noise + ("norm" in name)
    if config["dtype"] != "float32" and any(map(sparse.ROUTER.search, weights)):
        sparse.make_routers_decisive(weights, config, rng)
    if family in hybrid.HYBRID:
        weights = hybrid.as_published(family, weights)
    if family in gemma.GEMMA:
        weights = gemma.as_published(family, config, weights)
    weights = {name: each.to(getattr(torch, config["dtype"])) for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _add_long_rope(config):
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    factors = torch.linspace(1, 3, int(head_dim * config["partial_rotary_factor"]) // 2)
    scaling = {"short_factor": factors.tolist(), "long_factor": factors.square().tolist()}
    config.setdefault("rope_scaling", {"type": "longrope"} | scaling)
    config.setdefault("original_max_position_embeddings", config["max_position_embeddings"] // 2)


def _copy_tokenizer(tokenizer, folder, abridged):
    """Returns the fields of config.json that depend on it."""
    if tokenizer in TOKENIZERS:
        from trunkline.shared.checkpoint import resolve

        tokenizer = resolve(TOKENIZERS[tokenizer], None, weights=False)
    source = Path(tokenizer)
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    if abridged:
        abridge_tokenizer(folder)

    spec = json.loads((folder / "tokenizer.json").read_bytes())
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    fields = {"vocab_size": max(ids.values()) + 1}
    if (source / "tokenizer_config.json").exists():
        eos = json.loads((source / "tokenizer_config.json").read_bytes()).get("eos_token")
        if eos:
            fields["eos_token_id"] = ids[eos["content"] if isinstance(eos, dict) else eos]
    return fields


def _shapes(family, config):
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    for index in range(config.get("num_layers") or config["num_hidden_layers"]):
        if family == "longcat_flash":
            layer = sparse.longcat_layer(config)
        elif family in hybrid.HYBRID:
            layer = hybrid.layer(family, config, index, _attention(family, config))
        elif family in gemma.GEMMA:
            layer = gemma.layer(family, config, index, partial(_attention, family))
        else:
            norms = [
                "input",
                "post_attention",
                *["post_self_attn", "post_mlp"] * (family == "glm4"),
            ]
            layer = {f"{norm}_layernorm.weight": (hidden,) for norm in norms}
            layer |= _attention(family, config) | sparse.indexer(config, index)
            layer |= sparse.mixture(family, config, index) or _mlp(family, config)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes | gemma.outside_layers(config)


def _attention(family, config):
    if "v_head_dim" in config:
        return sparse.latent_attention("self_attn", config)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim
    bias = config.get("attention_bias", family in ("qwen2", "glm", "glm4"))
    shapes = {}
    gated = family.startswith(("qwen3_5", "qwen3_next"))
    for name, outputs in [("q_proj", q + gated * q), ("k_proj", kv), ("v_proj", kv)]:
        shapes |= linear(f"self_attn.{name}", outputs, hidden, bias)
    if family == "phi3":
        shapes = linear("self_attn.qkv_proj", q + 2 * kv, hidden)
    out_bias = config.get("attention_bias") and not family.startswith("glm")
    shapes |= linear("self_attn.o_proj", hidden, q, out_bias)
    if family == "minimax_m2":
        shapes |= {"self_attn.q_norm.weight": (q,), "self_attn.k_norm.weight": (kv,)}
    if family.startswith(("qwen3", "gemma3", "gemma4")) or (
        family == "glm4_moe" and config["use_qk_norm"]
    ):
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (head_dim,)
    if family == "gpt_oss":
        shapes["self_attn.sinks"] = (heads,)
    return shapes


def _mlp(family, config):
    hidden = config["hidden_size"]
    if family == "llama4":
        return mlp("feed_forward", config["intermediate_size_mlp"], hidden)
    if family in ("phi3", "glm", "glm4"):
        size = config["intermediate_size"]
        return linear("mlp.gate_up_proj", 2 * size, hidden) | linear("mlp.down_proj", hidden, size)
    if family != "granite4":
        return mlp("mlp", config["intermediate_size"], hidden, config.get("mlp_bias"))
    size = config["shared_intermediate_size"]
    gate_up = linear("shared_mlp.input_linear", 2 * size, hidden)
    return gate_up | linear("shared_mlp.output_linear", hidden, size)
