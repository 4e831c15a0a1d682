"""A tiny seeded checkpoint of any of transformers' causal language models, from its defaults."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY, LAYERS, MOST_PARAMETERS = 256, 4, 30_000_000

# Each value goes to whichever of these fields a config has.
_FIELDS: dict[str, Any] = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
    "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim": 64,
    "input_embedding_size output_embedding_size attention_hidden_size": 64,
    "intermediate_size ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim encoder_ffn_dim": 96,
    "dense_intermediate_size intermediate_size_mlp shared_intermediate_size": 96,
    "moe_intermediate_size moe_shared_expert_intermediate_size shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": LAYERS,
    "num_attention_heads n_head n_heads num_heads attention_heads": 4,
    "decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads num_global_key_value_heads": 2,
    "head_dim global_head_dim kv_channels hidden_size_per_layer_input": 16,
    "kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim": 16,
    "rotary_dim qk_rope_head_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_k moe_topk top_k_experts n_recurrent_layers": 2,
    "n_group topk_group first_k_dense_replace n_shared_experts n_input_layers n_output_layers": 1,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 512,
    "sliding_window sliding_window_size": 24,
    "sliding_window_pattern global_attn_every_n_layers": 2,
    "image_size patch_size": 14,
    "pad_token_id num_kv_shared_layers": 0,
    "bos_token_id decoder_start_token_id cls_token_id": 1,
    "eos_token_id sep_token_id": 2,
    "mm_tokens_per_image": 1,
    "is_decoder": True,
}
_VALUES = {field: value for fields, value in _FIELDS.items() for field in fields.split()}


def shrunk_config(kind: Any, **fields: Any) -> Any:
    """`kind` is the config's class."""
    known = inspect.signature(kind).parameters
    given = {field: value for field, value in _VALUES.items() if field in known}
    if "kv_lora_rank" in given:  # latent attention has as many KV heads, and derives their size
        given = {key: value for key, value in given.items() if key != "head_dim"}
        given["num_key_value_heads"] = 4
    for name in kind.sub_configs:
        if (inner := getattr(kind(), name)) is not None:
            given[name] = shrunk_config(type(inner)).to_dict()
    return kind(**given | fields)


def write_shrunk(model_type: str, folder: Path, **fields: Any) -> Path:
    """Its tensors have their published names, and keep activations and logits near unit size."""
    config = shrunk_config(transformers.CONFIG_MAPPING[model_type], **fields)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        if parameter.dim() > 1:
            parameter.data.copy_(noise * parameter.shape[-1] ** -0.5)
        else:
            parameter.data.add_(0.2 * noise * (parameter.data.abs().mean() or 1))
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0  # as some models make it while they load
    model.save_pretrained(folder)
    return folder
