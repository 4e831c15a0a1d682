"""The configs and layers of `checkpoints`' Gemma families."""

import torch

from tests.harness.sparse_checkpoints import linear, mlp, one_by_one

WINDOWED = {"head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 4.0}
GEMMA_4 = dict(WINDOWED, architectures=["Gemma4ForCausalLM"], model_type="gemma4_text")
GEMMA = {
    "gemma2": dict(
        WINDOWED,
        architectures=["Gemma2ForCausalLM"],
        model_type="gemma2",
        query_pre_attn_scalar=48,
        attn_logit_softcapping=2.0,
    ),
    "gemma3": dict(
        WINDOWED,
        architectures=["Gemma3ForCausalLM"],
        model_type="gemma3_text",
        query_pre_attn_scalar=48,
        sliding_window_pattern=2,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4": dict(
        GEMMA_4,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
    ),
    "gemma4_moe": dict(
        GEMMA_4,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
}


def settle(family, config):
    """Set the fields that follow from others, which a test may have overridden."""
    if family.startswith("gemma4"):
        kinds = ["sliding_attention", "full_attention"] * config["num_hidden_layers"]
        config.setdefault("layer_types", kinds[config["num_hidden_layers"] :])
        config.setdefault("global_head_dim", 2 * config["head_dim"])
        config.setdefault("vocab_size_per_layer_input", config["vocab_size"])


def outside_layers(config):
    size = config.get("hidden_size_per_layer_input")
    if not size:
        return {}
    width = size * config["num_hidden_layers"]
    return {
        "model.embed_tokens_per_layer.weight": (config["vocab_size_per_layer_input"], width),
        "model.per_layer_projection_norm.weight": (size,),
        **linear("model.per_layer_model_projection", width, config["hidden_size"]),
    }


def layer(family, config, index, attention):
    """The shapes of a layer's tensors. `attention` gives those of a config's attention."""
    hidden, size = config["hidden_size"], config["intermediate_size"]
    norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in norms}
    if not family.startswith("gemma4"):
        return shapes | attention(config) | mlp("mlp", size, hidden)

    full = config["layer_types"][index] == "full_attention"
    shares = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    own, absent = {"head_dim": config["global_head_dim"]} if full else {}, ("k_", "v_") * shares
    if full and config.get("attention_k_eq_v"):
        own["num_key_value_heads"], absent = config["num_global_key_value_heads"], (*absent, "v_")
    for name, shape in attention(config | own).items():
        if not name.removeprefix("self_attn.").startswith(absent):
            shapes[name] = shape
    shapes |= mlp("mlp", size << (shares and config["use_double_wide_mlp"]), hidden)
    if small := config["hidden_size_per_layer_input"]:
        shapes |= linear("per_layer_input_gate", small, hidden)
        shapes |= linear("per_layer_projection", hidden, small)
        shapes["post_per_layer_input_norm.weight"] = (hidden,)
    if config.get("enable_moe_block"):
        count = config["num_experts"]
        experts = one_by_one("", count, config["moe_intermediate_size"], hidden)
        shapes |= {name[1:]: shape for name, shape in experts.items()}
        shapes |= linear("router.proj", count, hidden)
        shapes |= {"router.scale": (hidden,), "router.per_expert_scale": (count,)}
        for side, number in [("post", 1), ("pre", 2), ("post", 2)]:
            shapes[f"{side}_feedforward_layernorm_{number}.weight"] = (hidden,)
    return shapes | {"layer_scalar": (1,)}


def as_published(family, config, weights):
    """Centre the vectors as published, keep scores near unit size, and stack the experts."""
    count, root = config.get("num_experts", 0), config["hidden_size"] ** 0.5
    if config["dtype"] != "float32":  # the votes for experts, which the model scales
        weights["model.embed_tokens.weight"][:, :count] /= root
    for name, tensor in weights.items():
        if "norm" in name and not family.startswith("gemma4"):
            tensor.sub_(1)
        elif name.endswith("k_norm.weight"):
            tensor.div_(len(tensor) ** 0.5)
        elif name.endswith(("scale", "scalar")):
            tensor.div_(3).add_(1).mul_(root if name.endswith("router.scale") else 1)
    for index in range(config["num_hidden_layers"] if count else 0):
        name = f"model.layers.{index}.experts"
        for stack, layers in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            rows = [
                weights.pop(f"{name}.{n}.{x}_proj.weight") for n in range(count) for x in layers
            ]
            weights[f"{name}.{stack}_proj"] = torch.cat(rows).unflatten(0, (count, -1))
    return weights
