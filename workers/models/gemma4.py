"""Gemma 4: Gemma 3 with larger heads where there is no window, and in some sizes more.

The large models use keys as values, and one has experts beside each MLP. The small ones have
per-layer embeddings, and their last layers read the KV of earlier ones.
"""

import re
from dataclasses import dataclass

from msgspec import Struct
from torch import Tensor

from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.attention import Attention, Heads, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture, Moe
from trunkline.workers.layers.parts import Norm
from trunkline.workers.layers.per_layer import per_layer_embeddings
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp, Model
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.gemma2 import NORMS
from trunkline.workers.models.gemma3 import Gemma3
from trunkline.workers.models.sandwich import Norms, Sandwiches, SandwichModel
from trunkline.workers.weights.checkpoint import Part


class LayerHeads(Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


@dataclass(frozen=True, slots=True)
class ExpertsBeside:
    after_mlp: Norm
    before_router: Norm
    before: Norm
    moe: Moe
    after: Norm

    def __call__(self, dense: Tensor, stream: Tensor) -> Tensor:
        sparse = self.moe.mix(self.before_router.apply(stream), self.before.apply(stream))
        return self.after_mlp.apply(dense).add_(self.after.apply(sparse))


class Gemma4(Gemma3, kw_only=True):
    vocab_size: Size = 262_144
    num_hidden_layers: Size = 30
    sliding_window: Size | None = 512
    use_bidirectional_attention: bool | str | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerHeads] | None = None  # how transformers saves those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262_144
    hidden_size_per_layer_input: Count | None = 256
    pad_token_id: int | None = 0
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        if self.rope_parameters is None:
            full = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            self.rope_parameters = {"full_attention": full}
        super().__post_init__()
        layers = range(self.num_hidden_layers)
        if {*map(self.slides, layers)} != {*map(self.slides, range(self.first_sharing))}:
            raise ValueError("num_kv_shared_layers leaves some layers no earlier one of their type")
        if any(heads.query % heads.kv or heads.size % 2 for heads in map(self.heads_of, layers)):
            raise ValueError("each layer's KV heads must divide its heads, and be of an even size")
        if len({(self.slides(index), self.heads_of(index)) for index in layers}) > 2:
            raise ValueError("per_layer_config must give the layers of one type the same heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must cover vocab_size")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and None in sizes:
            raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")

    @property
    def first_sharing(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def slides(self, index: int) -> bool:
        return index + 1 < self.num_hidden_layers and super().slides(index)

    def heads_of(self, index: int) -> Heads:
        (query, kv, size), own = self.heads, LayerHeads()
        if self.per_layer_config is not None:
            own = {int(key): each for key, each in self.per_layer_config.items()}.get(index, own)
        elif not self.slides(index):
            fewer = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerHeads(self.global_head_dim, fewer)
        return Heads(query, own.num_key_value_heads or kv, own.head_dim or size)

    def attention(
        self, make: Factory, index: int, kv_of: AttentionLayer | None = None
    ) -> Attention:
        heads, slides = self.heads_of(index), self.slides(index)
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            heads,
            rope=self.layer_rope(heads.size, slides=slides),
            scale=1,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, values=True),
            value_name="k_proj" if self.attention_k_eq_v and not slides else "v_proj",
            kv_of=kv_of,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        wide = self.use_double_wide_mlp and index >= self.first_sharing
        return make.gelu_mlp(f"model.layers.{index}.mlp", self.intermediate_size * (1 + wide))

    def experts(self, make: Factory, index: int) -> ExpertsBeside:
        assert self.num_experts and self.top_k_experts and self.moe_intermediate_size
        name, eps, hidden = f"model.layers.{index}", self.rms_norm_eps, self.hidden_size
        mixture = Mixture(
            experts=self.num_experts,
            size=self.moe_intermediate_size,
            layout=OneByOne(name),
            routing=Routing(self.top_k_experts, renormalize=True),
            router=f"{name}.router.proj",
            gains=f"{name}.router.per_expert_scale",
            gelu=True,
        )
        scale = Part(f"{name}.router.scale", (hidden,), range(hidden))
        weight = make.weights.derived(scale, lambda stored: stored * hidden**-0.5)
        return ExpertsBeside(
            make.norm(f"{name}.post_feedforward_layernorm_1", eps),
            Norm(make.weights.kernels, weight, eps),
            make.norm(f"{name}.pre_feedforward_layernorm_2", eps),
            make.moe(mixture),
            make.norm(f"{name}.post_feedforward_layernorm_2", eps),
        )

    def build(self, make: Factory) -> Model:
        parts, size = Sandwiches(self, make, Norms(*NORMS)), self.hidden_size_per_layer_input
        blocks, ends, per_layer = [], [], None
        latest: dict[bool, AttentionLayer] = {}  # that stores, with a window and without
        for index in range(self.num_hidden_layers):
            slides, scalar = self.slides(index), f"model.layers.{index}.layer_scalar"
            own = make.at(index)
            if index < self.first_sharing:
                latest[slides] = (attention := self.attention(own, index)).layer
            else:
                attention = self.attention(own, index, latest[slides])
            experts = self.experts(own, index) if self.enable_moe_block else None
            blocks.append(parts.block(index, attention, experts, None if size else scalar))
            if size:
                ends.append(parts.end(index, "post_per_layer_input_norm", scalar))
        if size:
            tokens, padding = self.vocab_size_per_layer_input, self.pad_token_id or 0
            per_layer = per_layer_embeddings(make, tokens, size, self.rms_norm_eps, ends, padding)
        cap = self.final_logit_softcapping
        return SandwichModel(parts, blocks, self.hidden_size**0.5, cap, per_layer)

    def may_begin_stage(self, index: int) -> bool:
        read = {*map(self.slides, range(self.first_sharing, self.num_hidden_layers))}
        stored = {*map(self.slides, range(index, self.first_sharing))}
        return read <= stored and not self.hidden_size_per_layer_input

    def ignores(self, tensor: str) -> bool:
        """Layers that read another's KV were published with weights for their own."""
        own = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", tensor)
        return bool(own and int(own[1]) >= self.first_sharing) or super().ignores(tensor)
