"""The configs and layers of `checkpoints`' hybrid families."""

from tests.harness.sparse_checkpoints import linear, mlp, one_by_one

DELTA_RULE = {
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
    "num_hidden_layers": 3,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SPARSE_DELTA_RULE = DELTA_RULE | EXPERTS
SPARSE_DELTA_RULE |= {"shared_expert_intermediate_size": 96, "num_hidden_layers": 2}
HYBRID = {
    "qwen3_5": dict(architectures=["Qwen3_5ForCausalLM"], model_type="qwen3_5_text", **DELTA_RULE),
    "qwen3_5_moe": dict(
        SPARSE_DELTA_RULE, architectures=["Qwen3_5MoeForCausalLM"], model_type="qwen3_5_moe_text"
    ),
    "qwen3_next": dict(
        SPARSE_DELTA_RULE, architectures=["Qwen3NextForCausalLM"], model_type="qwen3_next"
    ),
    "nemotron_h": dict(
        architectures=["NemotronHForCausalLM"],
        model_type="nemotron_h",
        hybrid_override_pattern="ME*-",
        head_dim=32,
        mamba_num_heads=6,
        mamba_head_dim=48,
        n_groups=3,
        ssm_state_size=16,
        n_routed_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=96,
        moe_shared_expert_intermediate_size=160,
        moe_latent_size=32,
        routed_scaling_factor=0.7,
    ),
    "granite4_h": dict(
        architectures=["GraniteMoeHybridForCausalLM"],
        model_type="granitemoehybrid",
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        mamba_expand=3,
        mamba_d_head=64,
        mamba_d_state=32,
        num_local_experts=5,
        num_experts_per_tok=2,
        intermediate_size=32,
        shared_intermediate_size=96,
    ),
    "lfm2": dict(
        architectures=["Lfm2ForCausalLM"],
        model_type="lfm2",
        num_hidden_layers=3,
        full_attn_idxs=[1],
        block_ff_dim=100,
        block_multiple_of=32,
    ),
    "lfm2_moe": dict(
        EXPERTS,
        architectures=["Lfm2MoeForCausalLM"],
        model_type="lfm2_moe",
        layer_types=["full_attention", "conv"],
        num_dense_layers=1,
        routed_scaling_factor=1.3,
    ),
}
SIGNS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
LFM2_LAYERS = "w1", "w3", "w2"


def settle(family, config):
    """Set the fields that follow from others, which a test may have overridden."""
    if family == "granite4_h":
        features = config["mamba_expand"] * config["hidden_size"]
        config["mamba_n_heads"] = features // config["mamba_d_head"]
    if family == "nemotron_h":
        config["num_hidden_layers"] = len(_nemotron_kinds(config))


def layer(family, config, index, attention):
    """The shapes of a layer's tensors. `attention` has those of an attention layer."""
    if family.startswith("qwen"):
        return _qwen_layer(family, config, index, attention)
    if family.startswith("lfm2"):
        return _lfm2_layer(config, index, attention)
    return (_nemotron_layer if family == "nemotron_h" else _granite_layer)(config, index, attention)


def as_published(family, weights):
    """Let some heads remember hundreds of tokens, and centre and name tensors as published."""
    for name, tensor in weights.items():
        if name.endswith("A_log"):
            tensor.mul_(5).sub_(4)
        elif family.startswith("qwen") and "norm" in name and "linear_attn" not in name:
            tensor.sub_(1)
    if family.startswith("lfm2"):
        return _renamed(weights, {"model.norm": "model.embedding_norm"})
    if family == "nemotron_h":
        ends = {"embed_tokens": "embeddings", "model.norm": "model.norm_f"}
        return _renamed(weights, ends | {"model.": "backbone."})
    return weights


def _qwen_layer(family, config, index, attention):
    hidden = config["hidden_size"]
    if "layer_types" in config:
        attends = config["layer_types"][index] == "full_attention"
    else:
        attends = (index + 1) % config["full_attention_interval"] == 0
    shapes = _norms(hidden, "input_layernorm", "post_attention_layernorm")
    shapes |= attention if attends else _under("linear_attn", _delta_rule(family, config))
    if family == "qwen3_5" or index in config.get("mlp_only_layers", ()):
        return shapes | mlp("mlp", config["intermediate_size"], hidden)
    return shapes | {
        **one_by_one("mlp", config["num_experts"], config["moe_intermediate_size"], hidden),
        **linear("mlp.gate", config["num_experts"], hidden),
        **mlp("mlp.shared_expert", config["shared_expert_intermediate_size"], hidden),
        **linear("mlp.shared_expert_gate", 1, hidden),
    }


def _delta_rule(family, config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    shapes = {
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
    }
    apart = dict(qkv=channels, z=values, a=heads, b=heads)
    interleaved = dict(qkvz=channels + values, ba=2 * heads)
    for name, outputs in (interleaved if family == "qwen3_next" else apart).items():
        shapes |= linear(f"in_proj_{name}", outputs, hidden)
    return shapes | linear("out_proj", hidden, values)


def _mamba(hidden, heads, size, keys, taps, bias, conv_bias):
    values, channels = heads * size, heads * size + 2 * keys
    return {
        **linear("in_proj", values + channels + heads, hidden, bias),
        "conv1d.weight": (channels, 1, taps),
        **({"conv1d.bias": (channels,)} if conv_bias else {}),
        **dict.fromkeys(["A_log", "dt_bias", "D"], (heads,)),
        "norm.weight": (values,),
        **linear("out_proj", hidden, values, bias),
    }


def _granite_layer(config, index, attention):
    hidden, shared = config["hidden_size"], config["shared_intermediate_size"]
    shapes = _norms(hidden, "input_layernorm", "post_attention_layernorm")
    if config["layer_types"][index] == "attention":
        shapes |= attention
    else:
        keys = config.get("mamba_n_groups", 1) * config["mamba_d_state"]
        sizes = config["mamba_n_heads"], config["mamba_d_head"], keys, config.get("mamba_d_conv", 4)
        biases = config.get("mamba_proj_bias"), config.get("mamba_conv_bias", True)
        shapes |= _under("mamba", _mamba(hidden, *sizes, *biases))
    if count := config["num_local_experts"]:
        size = config["intermediate_size"]
        shapes |= linear("block_sparse_moe.router.layer", count, hidden)
        shapes["block_sparse_moe.input_linear.weight"] = count, 2 * size, hidden
        shapes["block_sparse_moe.output_linear.weight"] = count, hidden, size
    shapes |= linear("shared_mlp.input_linear", 2 * shared, hidden)
    return shapes | linear("shared_mlp.output_linear", hidden, shared)


def _nemotron_kinds(config):
    return config.get("layers_block_type") or [SIGNS[x] for x in config["hybrid_override_pattern"]]


def _nemotron_layer(config, index, attention):
    hidden, kind = config["hidden_size"], _nemotron_kinds(config)[index]

    def ungated(size, width):
        return linear("up_proj", size, width) | linear("down_proj", width, size)

    if kind == "attention":
        shapes = _renamed(attention, {"self_attn.": ""})
    elif kind == "mamba":
        keys = config["n_groups"] * config["ssm_state_size"]
        sizes = config["mamba_num_heads"], config["mamba_head_dim"], keys, 4
        shapes = _mamba(hidden, *sizes, config.get("use_bias"), config.get("use_conv_bias", True))
    elif kind == "mlp":
        shapes = ungated(config["intermediate_size"], hidden)
    else:
        count, latent = config["n_routed_experts"], config["moe_latent_size"]
        shapes = linear("gate", count, hidden) | {"gate.e_score_correction_bias": (count,)}
        shared = ungated(config["moe_shared_expert_intermediate_size"], hidden)
        shapes |= _under("shared_experts", shared)
        for expert in range(count):
            own = ungated(config["moe_intermediate_size"], latent or hidden)
            shapes |= _under(f"experts.{expert}", own)
        if latent:
            shapes |= linear("fc1_latent_proj", latent, hidden)
            shapes |= linear("fc2_latent_proj", hidden, latent)
    return _norms(hidden, "norm") | _under("mixer", shapes)


def _lfm2_layer(config, index, attention):
    hidden, bias = config["hidden_size"], config.get("conv_bias")
    shapes, kinds = _norms(hidden, "operator_norm", "ffn_norm"), config.get("layer_types")
    if kinds[index] == "full_attention" if kinds else index in config["full_attn_idxs"]:
        size = attention["self_attn.q_proj.weight"][0] // config["num_attention_heads"]
        shapes |= _renamed(attention, {"o_proj": "out_proj"})
        shapes |= _norms(size, "self_attn.q_layernorm", "self_attn.k_layernorm")
    else:
        shapes |= linear("conv.in_proj", 3 * hidden, hidden, bias)
        shapes |= linear("conv.conv", hidden, 1, bias) | linear(
            "conv.out_proj", hidden, hidden, bias
        )
        shapes["conv.conv.weight"] = hidden, 1, config.get("conv_L_cache", 3)
    if index < config.get("num_dense_layers", index + 1):
        size = config.get("block_ff_dim", config["intermediate_size"])
        if config.get("block_auto_adjust_ff_dim", "block_ff_dim" in config):
            size = 2 * size // 3
            size += -size % config["block_multiple_of"]
        return shapes | mlp("feed_forward", size, hidden, layers=LFM2_LAYERS)
    count, size = config["num_experts"], config["moe_intermediate_size"]
    shapes |= one_by_one("feed_forward", count, size, hidden, layers=LFM2_LAYERS)
    if config.get("use_expert_bias", True):
        shapes["feed_forward.expert_bias"] = (count,)
    return shapes | linear("feed_forward.gate", count, hidden)


def _norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _renamed(tensors, changes):
    for old, new in changes.items():
        tensors = {name.replace(old, new): each for name, each in tensors.items()}
    return tensors
