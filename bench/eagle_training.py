"""Trains a small Llama and an EAGLE-3 head, each for a given time, and saves them as published."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

DEPTH = 4  # drafts that the head learns to chain
DECAY = 0.8  # of each further draft's loss
MOST_DRAFT_TOKENS = 32_000


class Head(nn.Module):
    """Its tensors have SpecForge's names."""

    def __init__(self, model: Any, counts: Tensor) -> None:
        """It may draft the commonest tokens, by these counts: half of them, or 32,000."""
        super().__init__()
        served, depth = model.config, model.config.num_hidden_layers
        hidden, heads = served.hidden_size, served.num_attention_heads
        self.layer_ids = 2, depth // 2, depth - 3
        self.config = LlamaConfig(
            vocab_size=served.vocab_size,
            hidden_size=hidden,
            intermediate_size=served.intermediate_size,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=served.num_key_value_heads,
        )
        size = min(len(counts) // 2, MOST_DRAFT_TOKENS)
        self.kept = counts.topk(size).indices.sort().values.to(model.device)
        self.fc = nn.Linear(len(self.layer_ids) * hidden, hidden, bias=False)
        self.midlayer: Any = llama.LlamaDecoderLayer(self.config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = self.midlayer.self_attn.get_submodule(name).out_features
            self.midlayer.self_attn.add_module(name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden)
        self.lm_head = nn.Linear(hidden, size, bias=False)
        self.rope = llama.LlamaRotaryEmbedding(self.config)
        self.to(model.device)
        self.lm_head.weight.data.copy_(model.get_output_embeddings().weight[self.kept])
        self.norm.weight.data.copy_(model.base_model.norm.weight)

    def chains(self, model: Any, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each depth, its logits at every place in the texts, and the model's own.

        From the second on it reads its own state, as when it drafts. It then sees the text's keys
        up to where the chain began, and the chain's own.
        """
        with torch.no_grad():
            seen = model(tokens, output_hidden_states=True, use_cache=False)
            embedded = model.get_input_embeddings()(tokens)
        layer, length = self.midlayer, tokens.shape[1] - DEPTH
        attention, at = layer.self_attn, torch.arange(length, device=tokens.device)
        read = torch.cat([seen.hidden_states[each] for each in self.layer_ids], dim=2)
        state, keys, values = self.fc(read[:, :length]).float(), [], []
        for depth in range(DEPTH):
            ahead = slice(depth + 1, depth + 1 + length)
            x = torch.cat([layer.input_layernorm(embedded[:, ahead]), layer.hidden_norm(state)], 2)
            q, k, v = (
                product(x).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
                for product in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = llama.apply_rotary_pos_emb(q, k, *self.rope(q, at[None] + depth))
            keys.append(k)
            values.append(v)
            mask = torch.cat([at[:, None] >= at, *[at[:, None] == at] * depth], dim=1)
            groups = attention.num_key_value_groups
            k, v = (torch.cat(each, dim=2).repeat_interleave(groups, 1) for each in (keys, values))
            x = functional.scaled_dot_product_attention(q, k, v, mask)
            state = state + attention.o_proj(x.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            yield self.lm_head(self.norm(state)), seen.logits[:, ahead]

    def loss(self, model: Any, tokens: Tensor) -> Tensor:
        losses = [
            functional.cross_entropy(
                own.flatten(0, 1), wanted[..., self.kept].softmax(2).flatten(0, 1)
            )
            for own, wanted in self.chains(model, tokens)
        ]
        return torch.stack([DECAY**depth * each for depth, each in enumerate(losses)]).sum()

    def agreement(self, model: Any, tokens: Tensor) -> list[float]:
        """By depth, how often its best token is the model's, after the texts' own tokens."""
        pairs = self.chains(model, tokens)
        same = (self.kept[own.argmax(2)] == wanted.argmax(2) for own, wanted in pairs)
        return [round(each.float().mean().item(), 3) for each in same]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(self.kept)}
        (folder / "config.json").write_text(json.dumps(self.config.to_diff_dict() | own, indent=2))
        kept, tensors = self.kept.cpu(), {k: v.cpu() for k, v in self.state_dict().items()}
        tensors["d2t"] = kept - torch.arange(len(kept))
        tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), kept)
        save_file(tensors, folder / "model.safetensors")


def train(
    parameters: Iterable[Tensor],
    loss_of: Callable[[Tensor], Tensor],
    batches: Iterator[Tensor],
    seconds: float,
    rate: float,
) -> int:
    """The learning rate follows the clock, so any device ends on time. Returns the tokens seen."""
    trained = [*parameters]
    optimizer = torch.optim.AdamW(trained, rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    began, tokens, steps = time.monotonic(), 0, 0
    while (done := (time.monotonic() - began) / seconds) < 1:
        steps += 1
        warm = min(steps / 30, 1)
        optimizer.param_groups[0]["lr"] = rate * warm * (1 + math.cos(math.pi * done)) / 2
        with mixed_precision((batch := next(batches)).device):
            loss = loss_of(batch)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += batch.numel()
    return tokens


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
