"""EAGLE heads and prediction layers under their published names, and what each computes."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.sparse_checkpoints import linear, mlp

HIDDEN, HEADS, KV_HEADS, INNER, THETA, EPS = 64, 4, 2, 96, 500.0, 1e-5


@dataclass(frozen=True)
class Head:
    """One layout. `reads` are the layers whose inputs it should take; without any it is EAGLE-1."""

    config: dict = field(default_factory=dict)
    reads: tuple = ()
    first: str = "layers.0"
    prefix: str = ""
    layer_config: dict | None = None  # the speculators format nests it
    embeds: bool = False
    draft_tokens: int | None = None
    biases: tuple = ()
    qk_norm: bool = False
    depth: int = 1
    window: int | None = None

    def write(self, folder, model, head_dim=16):
        """Returns the settings that serve it."""
        served = json.loads((model / "config.json").read_text())
        hidden, vocab = served["hidden_size"], served["vocab_size"]
        layer = dict(vocab_size=vocab, hidden_size=hidden, intermediate_size=INNER)
        layer |= dict(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=head_dim)
        layer |= dict(num_hidden_layers=self.depth, max_position_embeddings=16)
        layer |= dict(rope_theta=THETA, rms_norm_eps=EPS, **self.layer_config or {})
        config = layer if self.layer_config is None else dict(transformer_layer_config=layer)
        if self.draft_tokens:
            config["draft_vocab_size"] = self.draft_tokens
        rng, weights = torch.Generator().manual_seed(3), {}
        for name, shape in self._shapes(hidden, vocab, head_dim).items():
            noise = torch.randn(shape, generator=rng)
            value = noise * shape[-1] ** -0.5 if len(shape) > 1 else 0.3 * noise + ("norm" in name)
            weights[name if name.startswith("lm_head") else self.prefix + name] = value
        if self.draft_tokens:
            kept = torch.randperm(vocab, generator=rng)[: self.draft_tokens].sort().values
            weights["d2t"] = kept - torch.arange(len(kept))
            weights["t2d"] = torch.zeros(vocab, dtype=torch.bool).index_fill(0, kept, True)
        return save_head(folder, config | self.config, weights, "EAGLE3" if self.reads else "EAGLE")

    def _shapes(self, hidden, vocab, head_dim):
        shapes = linear("fc", hidden, (len(self.reads) or 2) * hidden, "fc" in self.biases)
        for index in range(self.depth):
            name, joins = f"layers.{index}" if index else self.first, self.reads and not index
            for letter, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True):
                sizes = heads * head_dim, 2 * hidden if joins else hidden, "qkv" in self.biases
                shapes |= linear(f"{name}.self_attn.{letter}_proj", *sizes)
            shapes |= linear(f"{name}.self_attn.o_proj", hidden, HEADS * head_dim)
            shapes |= mlp(f"{name}.mlp", INNER, hidden)
            norms = ["post_attention_layernorm"] + ["hidden_norm"] * bool(joins)
            norms += ["input_layernorm"] * bool(joins or index)
            shapes |= {f"{name}.{norm}.weight": (hidden,) for norm in norms}
            if self.qk_norm:
                shapes |= {f"{name}.self_attn.{x}_norm.weight": (head_dim,) for x in "qk"}
        if self.reads:
            shapes["norm.weight"] = (hidden,)
        if self.config.get("norm_before_fc"):
            shapes["input_norm.weight"] = (len(self.reads) * hidden,)
        if self.config.get("fc_norm"):
            shapes |= {f"fc_norm.{n}.weight": (hidden,) for n in range(len(self.reads))}
        if self.embeds:
            shapes["embed_tokens.weight"] = vocab, hidden
        return shapes | (linear("lm_head", self.draft_tokens, hidden) if self.draft_tokens else {})


def save_head(folder, config, weights, algorithm):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return dict(speculative_algorithm=algorithm, speculative_draft_model_path=str(folder))


SPECULATORS = dict(speculators_model_type="eagle3", architectures=["Eagle3Speculator"])
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# For a model of 7 layers.
LAYOUTS = {
    "EAGLE": Head(dict(architectures=["LlamaForCausalLM"]), embeds=True, biases=("fc",)),
    "EAGLE for Qwen2": Head(prefix="model.", biases=("qkv",), depth=2),
    "EAGLE-3": Head(
        dict(architectures=["LlamaForCausalLM"]), (2, 3, 4), "midlayer", draft_tokens=101
    ),
    "SpecForge": Head(
        dict(architectures=["LlamaForCausalLMEagle3"], eagle_config={LAYER_IDS: [0, 2, 5]}),
        (1, 3, 6),
        "midlayer",
    ),
    "speculators": Head(
        dict(SPECULATORS, norm_before_residual=True, norm_before_fc=True, **{LAYER_IDS: [0, 2, 5]}),
        (0, 2, 5),
        layer_config=dict(model_type="llama"),
        embeds=True,
        draft_tokens=101,
    ),
    "speculators 3.1": Head(
        dict(SPECULATORS, fc_norm=True, norm_output=True, **{LAYER_IDS: [1, 4]}),
        (1, 4),
        layer_config=dict(model_type="qwen3", layer_types=["sliding_attention"], sliding_window=20),
        draft_tokens=101,
        qk_norm=True,
        window=20,
    ),
}


class HeadReference:
    """A head in plain torch, on whole texts, over a model of transformers'."""

    def __init__(self, head, folder, model):
        stored = load_file(folder / "model.safetensors")
        self.weights = {name.removeprefix("model."): each for name, each in stored.items()}
        self.head, self.model = head, model

    def states(self, text):
        seen = self.model(torch.tensor([text]), output_hidden_states=True).hidden_states
        if not self.head.reads:
            return seen[-1][0]
        read = [seen[layer][0] for layer in self.head.reads]
        if self.head.config.get("fc_norm"):
            read = [self._norm(f"fc_norm.{n}", x) for n, x in enumerate(read)]
        return self._linear("fc", self._norm("input_norm", torch.cat(read, 1)))

    def predict(self, states, tokens):
        """The last state and its logits."""
        head, weights = self.head, self.weights
        table = weights.get("embed_tokens.weight", self.model.get_input_embeddings().weight)
        embedded, name = table[tokens], head.first
        if head.reads:
            normed = self._norm(f"{name}.hidden_norm", states)
            x = torch.cat([self._norm(f"{name}.input_layernorm", embedded), normed], 1)
            stream = normed if head.config.get("norm_before_residual") else states
        else:
            x = stream = self._linear("fc", torch.cat([embedded, states], 1))
        for index in range(head.depth):
            if index:
                name = f"layers.{index}"
                x = self._norm(f"{name}.input_layernorm", stream)
            stream = stream + self._attend(f"{name}.self_attn", x)
            x = self._norm(f"{name}.post_attention_layernorm", stream)
            gate, up = (self._linear(f"{name}.mlp.{each}_proj", x) for each in ("gate", "up"))
            stream = stream + self._linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)
        normed = self._norm("norm", stream[-1])
        if head.draft_tokens:
            logits = torch.full((len(table),), -torch.inf)
            logits[weights["t2d"]] = self._linear("lm_head", normed)
        else:
            logits = self.model.lm_head(normed)
        return normed if head.config.get("norm_output") else stream[-1], logits

    def _attend(self, name, x):
        q, k, v = (
            self._linear(f"{name}.{letter}_proj", x).unflatten(1, (heads, -1)).transpose(0, 1)
            for letter, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True)
        )
        half, at = q.shape[2] // 2, torch.arange(len(x))
        turn = torch.polar(torch.ones(()), at[:, None] * THETA ** (-torch.arange(half) / half))
        q, k = (
            torch.complex(*self._norm(f"{name}.{letter}_norm", each).chunk(2, 2)) * turn
            for letter, each in (("q", q), ("k", k))
        )
        q, k = (torch.cat([each.real, each.imag], 2) for each in (q, k))
        behind = at[:, None] - at
        seen = (behind >= 0) & (behind < (self.head.window or len(x)))
        out = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self._linear(f"{name}.o_proj", out.transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        weights = self.weights
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        """None, where the layout has none."""
        weight = self.weights.get(f"{name}.weight")
        return x if weight is None else torch.rms_norm(x, x.shape[-1:], weight, EPS)


def with_prediction_layer(folder, family, **config):
    """A hybrid with its `mtp.` tensors, and a model that has only those layers, in `layers`."""
    served = tiny_checkpoint(folder / "served", family, num_nextn_predict_layers=1, **config)
    if family == "nemotron_h":
        own, layers = dict(hybrid_override_pattern="*E"), "backbone.layers."
        names = [f"layers.0.{each}" for each in ("enorm", "hnorm", "eh_proj")]
        last = {"backbone.norm_f.weight": "mtp.layers.1.final_layernorm.weight"}
    else:
        own, layers = dict(num_hidden_layers=1, full_attention_interval=1), "model.layers."
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"]
        last = {"model.norm.weight": "mtp.norm.weight"}
    alone = tiny_checkpoint(folder / "layers", family, seed=1, **config | own)
    weights, rng = load_file(served / "model.safetensors"), torch.Generator().manual_seed(2)
    for name, tensor in load_file(alone / "model.safetensors").items():
        if name.startswith(layers) or name in last:
            weights[last.get(name, name.replace(layers, "mtp.layers."))] = tensor
    hidden = json.loads((served / "config.json").read_text())["hidden_size"]
    joining = [0.3 * torch.randn(hidden, generator=rng) + (family == "nemotron_h") for _ in "eh"]
    joining.append(torch.randn(hidden, 2 * hidden, generator=rng) * (2 * hidden) ** -0.5)
    for name, each in zip(names, joining, strict=True):
        weights[f"mtp.{name}.weight"] = each.to(tensor.dtype)
    save_file(weights, served / "model.safetensors", metadata={"format": "pt"})
    return served, alone, joining


def exact_head(folder, algorithm):
    """A model, and the settings of a head that computes its next state without error.

    The stream's first half is the token's embedding. The first layer adds a function of two
    tokens to the other half, so the head needs both the new token and the state before it. EAGLE's
    layer then repeats the model's second, attention included. A huge epsilon makes norms linear.
    """
    shape = dict(num_key_value_heads=HEADS, rms_norm_eps=1e8, sliding_window=2, vocab_size=128)
    model = tiny_checkpoint(folder / "model", "mistral", tokenizer=None, **shape)
    weights, same, half = load_file(model / "model.safetensors"), torch.eye(HIDDEN), HIDDEN // 2
    for name, tensor in weights.items():
        if "norm" in name:
            tensor.fill_(1e4)
        elif "o_proj" in name or "down_proj" in name:
            tensor[:half] = 0
    weights["model.embed_tokens.weight"][:, half:] = 0
    weights["model.embed_tokens.weight"] *= 8
    first, second = (
        {name[15:-7]: each for name, each in weights.items() if f"layers.{index}." in name}
        for index in range(2)
    )
    first["self_attn.q_proj"].zero_()  # so it takes the mean of two tokens
    first["self_attn.v_proj"].copy_(same)
    first["self_attn.o_proj"][:, half:] = first["mlp.down_proj"][:] = 0
    mean = first["self_attn.o_proj"] / 2

    config = json.loads((model / "config.json").read_text())
    config |= dict(num_hidden_layers=1, layer_types=["sliding_attention"])
    if algorithm == "EAGLE":
        layer = {name: each for name, each in second.items() if name != "input_layernorm"}
        head = {"fc": torch.cat([same + mean, mean], 1)}
    else:  # its attention sees one token, and stands for the first layer
        second["self_attn.o_proj"].zero_()
        config |= {"sliding_window": 1, LAYER_IDS: [1]}
        norm, joined = second["input_layernorm"], torch.cat([same + mean, mean - same], 1)
        layer = second | {f"self_attn.{x}_proj": joined for x in "qkv"}
        layer |= {"self_attn.o_proj": same, "hidden_norm": norm}
        head = {"fc": same, "norm": norm}
    head |= {f"layers.0.{name}": each for name, each in layer.items()}
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    head = {f"{name}.weight": each.clone() for name, each in head.items()}
    return model, save_head(folder / "head", config, head, algorithm)
