"""The configs and tensors of the sparse families, laid out as their publishers store them."""

import re

import torch

YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 1024}
LATENT = {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
DEEPSEEK = LATENT | {
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
# With few heads, many keys would tie at a score of 0, and transformers takes any of those.
INDEXER = {"index_n_heads": 24, "index_head_dim": 20}
SPARSE = {
    "mixtral": dict(
        architectures=["MixtralForCausalLM"],
        model_type="mixtral",
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "qwen3_moe": dict(
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=3,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    ),
    "granite_moe": dict(
        architectures=["GraniteMoeForCausalLM"],
        model_type="granitemoe",
        num_local_experts=8,
        num_experts_per_tok=3,
    ),
    "deepseek_v2": dict(
        DEEPSEEK,
        architectures=["DeepseekV2ForCausalLM"],
        model_type="deepseek_v2",
        n_shared_experts=2,
        topk_method="group_limited_greedy",
        routed_scaling_factor=1.7,
    ),
    "deepseek_v3": dict(
        DEEPSEEK,
        architectures=["DeepseekV3ForCausalLM"],
        model_type="deepseek_v3",
        n_shared_experts=1,
        routed_scaling_factor=2.5,
    ),
    "deepseek_v32": dict(
        DEEPSEEK | INDEXER,
        architectures=["DeepseekV32ForCausalLM"],
        model_type="deepseek_v32",
        n_shared_experts=1,
    ),
    "glm5": dict(
        LATENT | INDEXER,
        architectures=["GlmMoeDsaForCausalLM"],
        model_type="glm_moe_dsa",
        num_hidden_layers=4,
        index_topk_freq=2,
        index_skip_topk_offset=1,
        moe_intermediate_size=32,
        first_k_dense_replace=1,
        n_routed_experts=6,
        n_shared_experts=1,
        num_experts_per_tok=2,
    ),
    "longcat_flash": dict(
        LATENT,
        architectures=["LongcatFlashForCausalLM"],
        model_type="longcat_flash",
        ffn_hidden_size=96,
        expert_ffn_hidden_size=32,
        n_routed_experts=8,
        zero_expert_num=4,
        moe_topk=3,
        routed_scaling_factor=1.7,
    ),
    "glm4_moe": dict(
        architectures=["Glm4MoeForCausalLM"],
        model_type="glm4_moe",
        head_dim=32,
        attention_bias=True,
        use_qk_norm=True,
        moe_intermediate_size=32,
        first_k_dense_replace=1,
        n_routed_experts=6,
        n_shared_experts=1,
        num_experts_per_tok=2,
        routed_scaling_factor=1.7,
    ),
    "glm4_moe_lite": dict(
        LATENT,
        architectures=["Glm4MoeLiteForCausalLM"],
        model_type="glm4_moe_lite",
        moe_intermediate_size=32,
        first_k_dense_replace=1,
        n_routed_experts=6,
        n_shared_experts=1,
        num_experts_per_tok=2,
    ),
    "minimax_m2": dict(
        architectures=["MiniMaxM2ForCausalLM"],
        model_type="minimax_m2",
        head_dim=32,
        rotary_dim=16,
        intermediate_size=32,
        num_local_experts=5,
        num_experts_per_tok=2,
    ),
    "llama4": dict(
        architectures=["Llama4ForCausalLM"],
        model_type="llama4_text",
        head_dim=32,
        attention_chunk_size=24,
        no_rope_layer_interval=2,
        floor_scale=10,
        attn_scale=0.3,
        intermediate_size=32,
        intermediate_size_mlp=96,
        num_local_experts=5,
        num_experts_per_tok=1,
    ),
    "gpt_oss": dict(
        architectures=["GptOssForCausalLM"],
        model_type="gpt_oss",
        head_dim=16,
        attention_bias=True,
        sliding_window=24,
        num_local_experts=8,
        num_experts_per_tok=3,
        swiglu_limit=1.5,
        rope_scaling=YARN | {"truncate": False},
    ),
}
ROUTER = re.compile(r"\.(gate|router|router\.(layer|classifier|proj))\.weight$")
# Whatever adds to the residual stream.
WRITER = re.compile(r"\.(o_proj|out_proj|down_proj|w2|output_linear|fc2_latent_proj)")
ROUTERS_NORM = re.compile(r"post_attention_layernorm|ffn_norm|layers\.\d+\.norm")


def settle(family, config):
    """Set the fields that follow from others, which a test may have overridden."""
    if "v_head_dim" in config:
        config["num_key_value_heads"] = config["num_attention_heads"]
        config["head_dim"] = config["qk_rope_head_dim"]
    if "index_n_heads" in config:
        # In 16 bits all tokens are chosen, since rounding would turn the last few of a choice.
        config.setdefault("index_topk", 12 if config["dtype"] == "float32" else 2048)
        if config["index_head_dim"] <= config["qk_rope_head_dim"]:
            config["index_head_dim"] = 2 * config["qk_rope_head_dim"]
    if family == "glm4_moe_lite":
        dense, layers = config["first_k_dense_replace"], config["num_hidden_layers"]
        config["mlp_layer_types"] = ["dense"] * dense + ["sparse"] * (layers - dense)
    if family == "longcat_flash":
        config["num_layers"] = config.pop("num_hidden_layers")
        del config["intermediate_size"]


def linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def mlp(name, size, hidden, bias=False, layers=("gate_proj", "up_proj", "down_proj")):
    sizes = [(size, hidden), (size, hidden), (hidden, size)]
    shapes = {}
    for layer, (outputs, inputs) in zip(layers, sizes, strict=True):
        shapes |= linear(f"{name}.{layer}", outputs, inputs, bias)
    return shapes


def latent_attention(name, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank, bias = (
        config.get(k) for k in ("q_lora_rank", "kv_lora_rank", "attention_bias")
    )
    plain, rotated, values = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
    shapes = {
        **linear(f"{name}.kv_a_proj_with_mqa", kv_rank + rotated, hidden, bias),
        f"{name}.kv_a_layernorm.weight": (kv_rank,),
        **linear(f"{name}.kv_b_proj", heads * (plain + values), kv_rank),
        **linear(f"{name}.o_proj", hidden, heads * values, bias),
    }
    if q_rank is None:
        return shapes | linear(f"{name}.q_proj", heads * (plain + rotated), hidden)
    return shapes | {
        **linear(f"{name}.q_a_proj", q_rank, hidden, bias),
        f"{name}.q_a_layernorm.weight": (q_rank,),
        **linear(f"{name}.q_b_proj", heads * (plain + rotated), q_rank),
    }


def indexer(config, index):
    """Its tensors; none for a layer that has no indexer."""
    steps = max(index + 1 - config.get("index_skip_topk_offset", 2), 0)
    shared = steps % config.get("index_topk_freq", 1)
    if listed := config.get("indexer_types") or config.get("index_topk_pattern"):
        shared = listed[index] in ("shared", "S")
    if shared or "index_n_heads" not in config:
        return {}
    heads, size, name = config["index_n_heads"], config["index_head_dim"], "self_attn.indexer"
    return {
        **linear(f"{name}.wq_b", heads * size, config["q_lora_rank"]),
        **linear(f"{name}.wk", size, config["hidden_size"]),
        **linear(f"{name}.weights_proj", heads, config["hidden_size"]),
        f"{name}.k_norm.weight": (size,),
        f"{name}.k_norm.bias": (size,),
    }


def longcat_layer(config):
    hidden, count = config["hidden_size"], config["n_routed_experts"]
    choices = count + config["zero_expert_num"]
    shapes = one_by_one("mlp", count, config["expert_ffn_hidden_size"], hidden)
    shapes |= linear("mlp.router.classifier", choices, hidden)
    shapes["mlp.router.e_score_correction_bias"] = (choices,)
    for half in range(2):
        shapes |= latent_attention(f"self_attn.{half}", config)
        shapes |= mlp(f"mlps.{half}", config["ffn_hidden_size"], hidden)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{norm}.{half}.weight"] = (hidden,)
    return shapes


def mixture(family, config, index):
    """The tensors of a layer's router and experts; none for a dense layer."""
    hidden = config["hidden_size"]
    size = config.get("moe_intermediate_size", config["intermediate_size"])
    count = config.get("num_local_experts") or config.get("n_routed_experts")
    if family in ("mixtral", "minimax_m2"):
        experts = one_by_one("block_sparse_moe", count, size, hidden, layers=("w1", "w3", "w2"))
        if family == "minimax_m2":
            experts["block_sparse_moe.e_score_correction_bias"] = (count,)
        return experts | linear("block_sparse_moe.gate", count, hidden)
    if family == "granite_moe":
        return linear("block_sparse_moe.router.layer", count, hidden) | {
            "block_sparse_moe.input_linear.weight": (count, 2 * size, hidden),
            "block_sparse_moe.output_linear.weight": (count, hidden, size),
        }
    if family == "gpt_oss":
        return linear("mlp.router", count, hidden, bias=True) | {
            "mlp.experts.gate_up_proj": (count, hidden, 2 * size),
            "mlp.experts.gate_up_proj_bias": (count, 2 * size),
            "mlp.experts.down_proj": (count, size, hidden),
            "mlp.experts.down_proj_bias": (count, hidden),
        }
    if family == "llama4" and (index + 1) % config.get("interleave_moe_layer_step", 1) == 0:
        return linear("feed_forward.router", count, hidden) | {
            "feed_forward.experts.gate_up_proj": (count, hidden, 2 * size),
            "feed_forward.experts.down_proj": (count, size, hidden),
            **mlp("feed_forward.shared_expert", size, hidden),
        }
    if family == "qwen3_moe":
        count, step = config["num_experts"], config.get("decoder_sparse_step", 1)
        if (index + 1) % step == 0 and index not in config.get("mlp_only_layers", ()):
            return one_by_one("mlp", count, size, hidden) | linear("mlp.gate", count, hidden)
    if (
        family.startswith(("deepseek", "glm4_", "glm5"))
        and index >= config["first_k_dense_replace"]
    ):
        shapes = one_by_one("mlp", count, size, hidden) | linear("mlp.gate", count, hidden)
        if family != "deepseek_v2":
            shapes["mlp.gate.e_score_correction_bias"] = (count,)
        return shapes | mlp("mlp.shared_experts", size * config["n_shared_experts"], hidden)
    return {}


def one_by_one(name, count, size, hidden, **names):
    shapes = {}
    for expert in range(count):
        shapes |= mlp(f"{name}.experts.{expert}", size, hidden, **names)
    return shapes


def make_routers_decisive(weights, config, rng):
    """Leave no near tie that rounding could turn, so that 16-bit logits can be compared.

    A token's embedding votes for its experts in its first few features. No layer adds to those,
    and routers read little else.
    """
    routers = [weights[name] for name in weights if ROUTER.search(name)]
    count, vocab = len(routers[0]), config["vocab_size"]
    top_k = config.get("moe_topk") or config.get("top_k_experts") or config["num_experts_per_tok"]
    groups = config.get("n_group") or 1
    shut = torch.rand(vocab, groups, generator=rng).argsort() >= (config.get("topk_group") or 1)
    luck = (
        torch.rand(vocab, count, generator=rng) - shut.repeat_interleave(count // groups, 1) * 1.0
    )
    votes = torch.full((vocab, count), -1.0).scatter_(1, luck.topk(top_k).indices, 1.0)
    weights["model.embed_tokens.weight"][:, :count] = votes * (1 + luck.abs() / 2)

    for router in routers:
        router *= 0.05
        router[:, :count] = 2 * torch.eye(count)
    for name, tensor in weights.items():
        if ROUTERS_NORM.search(name):
            tensor[:count] = 1
        elif name.endswith(("correction_bias", "router.bias", "expert_bias")):
            tensor *= 0.05
        elif WRITER.search(name):
            tensor.narrow(-2 if name.endswith(".weight") else -1, 0, count).zero_()
