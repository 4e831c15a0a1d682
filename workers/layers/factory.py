"""Builds layers from a checkpoint's tensors. Sharding happens here, unseen by model files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from workers.attention.interface import AttentionLayer
from workers.kernels.interface import Kernels
from workers.layers.latent import LatentAttention, Latents
from workers.layers.moe import (
    Float32Linear,
    Mixture,
    Moe,
    check_experts,
    check_routing,
    rounded_input,
)
from workers.layers.packed import PackedLinear, PackedMlp, RoundedInput
from workers.layers.parts import Attention, GatedMlp, Linear, Norm, Projection, Vocabulary
from workers.layers.products import Reorder, biases_of, matrices_of, read_product
from workers.layers.rope import Rope
from workers.layers.stacking import Cut
from workers.layers.weights import Part, Source
from workers.parallel.exchange import AllToAll
from workers.parallel.group import Group
from workers.parallel.shares import expert_share, feature_share, head_share, vocabulary_share

# Wraps a projection whose outputs are these layers' rows, one below the other, then reordered.
Adapt: TypeAlias = Callable[[Projection, Sequence[Part], Reorder | None], Projection]


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Factory:
    def __init__(
        self,
        weights: Source,
        kernels: Kernels,
        group: Group,
        hidden_size: int,
        positions: int,
        expert_teams: int,
        adapt: Adapt | None = None,
    ) -> None:
        self.positions = positions  # that the model must serve
        self._weights = weights
        self._kernels = kernels
        self._group = group
        self._hidden = hidden_size
        self._expert_teams = expert_teams
        self._adapt = adapt
        self._last_norm: Norm | None = None  # families build a norm, then what reads it
        self._rope_tables: dict[Rope, Tensor] = {}

    def norm(self, name: str, eps: float) -> Norm:
        self._last_norm = Norm(self._kernels, self._vector(f"{name}.weight", self._hidden), eps)
        return self._last_norm

    def attention(
        self,
        name: str,
        index: int,
        shape: Heads,
        *,
        rope: Rope | None,
        scale: float | None = None,
        window: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        sinks: bool = False,
    ) -> Attention:
        heads, kv_heads, head_dim = shape
        own, own_kv = head_share(heads, kv_heads, self._group.rank, self._group.size)
        q = range(own.start * head_dim, own.stop * head_dim)
        kv = range(own_kv.start * head_dim, own_kv.stop * head_dim)
        projections = [
            Part(f"{name}.q_proj", (heads * head_dim, self._hidden), q),
            Part(f"{name}.k_proj", (kv_heads * head_dim, self._hidden), kv),
            Part(f"{name}.v_proj", (kv_heads * head_dim, self._hidden), kv),
        ]
        normed = qk_norm_eps is not None
        own_sinks = Part(f"{name}.sinks", (heads,), own)
        layer = AttentionLayer(
            index=index,
            heads=len(own),
            kv_heads=len(own_kv),
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            window=window if window and window < self.positions else None,
            rope=None if rope is None else self._rope_table(rope),
            q_norm=self._vector(f"{name}.q_norm.weight", head_dim) if normed else None,
            k_norm=self._vector(f"{name}.k_norm.weight", head_dim) if normed else None,
            norm_eps=qk_norm_eps or 0.0,
            sinks=self._weights.read([own_sinks], torch.float32) if sinks else None,
            kv_scales=self._weights.cache_scales(name, kv_heads, own_kv),
        )
        return Attention(
            layer,
            self._linear(projections, qkv_bias),
            self._to_hidden(f"{name}.o_proj", heads * head_dim, q, out_bias),
            self._group,
        )

    def latent_attention(self, name: str, index: int, shape: Latents) -> LatentAttention:
        """Ranks divide the heads. Each computes and caches the whole latent."""
        own, _ = head_share(shape.heads, 1, self._group.rank, self._group.size)
        rank, width = shape.kv_rank, shape.kv_rank + shape.rope.head_dim

        def heads_of(layer: str, features: int, inputs: int) -> Part:
            rows = range(own.start * features, own.stop * features)
            return Part(f"{name}.{layer}", (shape.heads * features, inputs), rows)

        def norm(layer: str, size: int, scale: float = 1) -> Norm:
            weight = self._vector(f"{name}.{layer}.weight", size, torch.float32) * scale
            return Norm(self._kernels, weight.to(self._weights.dtype), shape.norm_eps)

        def pair_queries(rows: Tensor) -> None:
            shape.pair_halves(rows.unflatten(0, (len(own), -1)))

        def pair_compressed(rows: Tensor) -> None:
            shape.pair_halves(rows[None])
            if shape.q_rank is None:
                pair_queries(rows[:-width])

        q_features = shape.unrotated + shape.rope.head_dim
        if shape.q_rank is None:
            q, expand_q = heads_of("q_proj", q_features, self._hidden), None
        else:
            q = Part(f"{name}.q_a_proj", (shape.q_rank, self._hidden), range(shape.q_rank))
            q_b = heads_of("q_b_proj", q_features, shape.q_rank)
            expand_q = norm("q_a_layernorm", shape.q_rank), self._linear([q_b], False, pair_queries)
        kv = Part(f"{name}.kv_a_proj_with_mqa", (width, self._hidden), range(width))
        kv_b = heads_of("kv_b_proj.weight", shape.unrotated + shape.values, rank)
        by_head = self._weights.read([kv_b]).view(len(own), -1, rank)
        outputs = range(own.start * shape.values, own.stop * shape.values)
        rope = self._rope_table(shape.rope)
        return LatentAttention(
            AttentionLayer(index, len(own), 1, width, shape.scale, rope=rope, latent=rank),
            self._linear([q, kv], shape.bias, pair_compressed),
            expand_q,
            norm("kv_a_layernorm", rank, shape.kv_scale),
            by_head[:, : shape.unrotated],
            by_head[:, shape.unrotated :].mT,
            self._to_hidden(f"{name}.o_proj", shape.heads * shape.values, outputs, shape.bias),
            self._group,
        )

    def moe(self, mixture: Mixture) -> Moe:
        count, shared, teams = mixture.experts, mixture.routing.shared, self._expert_teams
        choices = count + mixture.zero_experts
        check_routing(mixture.routing, choices)
        own = expert_share(count, self._group.rank, self._group.size, teams)
        features = feature_share(mixture.size, own.member, own.members)
        cut = Cut(count, mixture.size, self._hidden, shared, own.experts, features)

        gate = Part(mixture.router, (choices, self._hidden), range(choices))
        router = self._router(gate, mixture.router_bias, mixture.float32_router)
        correction = exchange = None
        if mixture.corrected:
            name = f"{mixture.corrected}.e_score_correction_bias"
            correction = self._vector(name, choices, torch.float32)
        if teams > 1:
            exchange = AllToAll(self._group, teams, count, shared, self._weights.device)
        experts = mixture.layout.read(self._weights, cut)
        check_experts(self._kernels, mixture, experts)
        rounded = None if exchange else rounded_input(self._kernels, experts)
        self._read_last_norm(rounded)
        return Moe(
            self._kernels, mixture, router, correction, experts, self._group, exchange, rounded
        )

    def mlp(self, name: str, size: int, *, bias: bool = False) -> GatedMlp | PackedMlp:
        own = feature_share(size, self._group.rank, self._group.size)
        gate = Part(f"{name}.gate_proj", (size, self._hidden), own)
        up = Part(f"{name}.up_proj", (size, self._hidden), own)
        down = self._to_hidden(f"{name}.down_proj", size, own, bias)
        return self._gated_mlp(self._linear([gate, up], bias), down)

    def fused_mlp(self, gate_up_name: str, down_name: str, size: int) -> GatedMlp | PackedMlp:
        """For checkpoints that store the gate's rows and then up's in one tensor."""
        own = feature_share(size, self._group.rank, self._group.size)
        gate = Part(gate_up_name, (2 * size, self._hidden), own)
        up = Part(gate_up_name, gate.shape, range(size + own.start, size + own.stop))
        down = self._to_hidden(down_name, size, own, bias=False)
        return self._gated_mlp(self._linear([gate, up], bias=False), down)

    def vocabulary(self, embedding_name: str, head_name: str, size: int, tied: bool) -> Vocabulary:
        own = vocabulary_share(size, self._group.rank, self._group.size)
        layers = [Part(name, (size, self._hidden), own) for name in (embedding_name, head_name)]
        parts = matrices_of(layers)
        if not tied:
            logits = read_product(self._weights, self._kernels, layers[1:], None, convert=False)
            return Vocabulary(size, own, self._weights.read(parts[:1]), logits, self._group)
        # Stored under either name, or under both.
        parts = [part for part in parts if part.name in self._weights] or parts
        tables = [self._weights.read([part]) for part in parts]
        embedding, head = tables[0], tables[-1]
        # Fine-tuning may have parted the two without a change to the config.
        if head is not embedding and head.equal(embedding):
            head = embedding
        logits = Linear(self._kernels, self._kernels.pack(head), None)
        return Vocabulary(size, own, embedding, logits, self._group)

    def whole_linear(self, name: str, outputs: int, inputs: int) -> Projection:
        """Every rank has all of it."""
        return self._linear([Part(name, (outputs, inputs), range(outputs))], bias=False)

    def _gated_mlp(self, gate_up: Projection, down: Projection) -> GatedMlp | PackedMlp:
        if isinstance(gate_up, PackedLinear) and isinstance(down, PackedLinear):
            return PackedMlp(gate_up, down, self._group)
        return GatedMlp(gate_up, down, self._group)

    def _to_hidden(self, name: str, inputs: int, own: range, bias: bool) -> Projection:
        """A layer that reads this rank's features. The ranks' outputs sum to the whole."""
        return self._linear([Part(name, (self._hidden, inputs), range(self._hidden), own)], bias)

    def _linear(
        self, layers: Sequence[Part], bias: bool, reorder: Reorder | None = None
    ) -> Projection:
        """Every projection is built here: some outputs of the named layers, as one product."""
        offset = self._weights.read(biases_of(layers)) if bias else None
        if layers[0].columns is not None and self._group.rank:
            offset = None  # the sum over ranks must count it once
        product = read_product(self._weights, self._kernels, layers, offset, reorder, convert=True)
        if layers[0].columns is None:
            fits = layers[0].shape[1] == self._hidden
            self._read_last_norm(
                product.input if fits and isinstance(product, PackedLinear) else None
            )
        return product if self._adapt is None else self._adapt(product, layers, reorder)

    def _read_last_norm(self, reader: RoundedInput | None) -> None:
        norm, self._last_norm = self._last_norm, None
        if norm is not None:
            norm.reader = reader

    def _router(self, gate: Part, bias: bool, float32: bool) -> Callable[[Tensor], Tensor]:
        dtype = torch.float32 if float32 else None
        weight = self._weights.read(matrices_of([gate]), dtype)
        offset = self._weights.read(biases_of([gate]), dtype) if bias else None
        if float32:
            return Float32Linear(weight, offset)
        return Linear(self._kernels, self._kernels.pack(weight), offset)

    def _vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._weights.read([Part(name, (size,), range(size))], dtype)

    def _rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope.table(self.positions, self._weights.device)
        return self._rope_tables[rope]
