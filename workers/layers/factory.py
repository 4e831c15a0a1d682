"""Builds layers from a checkpoint's tensors. Sharding happens here, unseen by model files."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from workers.attention.interface import AttentionLayer
from workers.kernels.interface import Kernels
from workers.layers.parts import Attention, GatedMlp, Linear, Norm, Vocabulary
from workers.layers.rope import Rope
from workers.layers.weights import Part, Weights
from workers.parallel.group import Group
from workers.parallel.shares import feature_share, head_share, vocabulary_share


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Factory:
    def __init__(
        self, weights: Weights, kernels: Kernels, group: Group, hidden_size: int, positions: int
    ) -> None:
        self.positions = positions  # that the model must serve
        self._weights = weights
        self._kernels = kernels
        self._group = group
        self._hidden = hidden_size
        self._rope_tables: dict[Rope, Tensor] = {}

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self._kernels, self._vector(f"{name}.weight", self._hidden), eps)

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
        )
        return Attention(
            layer,
            self._linear(projections, qkv_bias),
            self._to_hidden(f"{name}.o_proj", heads * head_dim, q, out_bias),
            self._group,
        )

    def mlp(self, name: str, size: int, *, bias: bool = False) -> GatedMlp:
        own = feature_share(size, self._group.rank, self._group.size)
        gate = Part(f"{name}.gate_proj", (size, self._hidden), own)
        up = Part(f"{name}.up_proj", (size, self._hidden), own)
        down = self._to_hidden(f"{name}.down_proj", size, own, bias)
        return GatedMlp(self._linear([gate, up], bias), down, self._group)

    def fused_mlp(self, gate_up_name: str, down_name: str, size: int) -> GatedMlp:
        """For checkpoints that store the gate's rows and then up's in one tensor."""
        own = feature_share(size, self._group.rank, self._group.size)
        gate = Part(gate_up_name, (2 * size, self._hidden), own)
        up = Part(gate_up_name, gate.shape, range(size + own.start, size + own.stop))
        down = self._to_hidden(down_name, size, own, bias=False)
        return GatedMlp(self._linear([gate, up], bias=False), down, self._group)

    def vocabulary(self, embedding_name: str, head_name: str, size: int, tied: bool) -> Vocabulary:
        own = vocabulary_share(size, self._group.rank, self._group.size)
        names = [f"{embedding_name}.weight", f"{head_name}.weight"]
        if tied:  # stored under either name, or under both
            names = [name for name in names if name in self._weights] or names
        tables = [self._weights.read([Part(name, (size, self._hidden), own)]) for name in names]
        embedding, head = tables[0], tables[-1]
        # Fine-tuning may have parted the two without a change to the config.
        if tied and head is not embedding and head.equal(embedding):
            head = embedding
        logits = Linear(self._kernels, self._kernels.pack(head), None)
        return Vocabulary(size, own, embedding, logits, self._group)

    def _to_hidden(self, name: str, inputs: int, own: range, bias: bool) -> Linear:
        """A layer that reads this rank's features. The ranks' outputs sum to the whole."""
        whole = Part(name, (self._hidden, inputs), range(self._hidden))
        return self._linear([whole], bias, own)

    def _linear(self, layers: Sequence[Part], bias: bool, inputs: range | None = None) -> Linear:
        """Every projection is built here: some outputs of the named layers, as one product."""
        weights = [Part(f"{layer.name}.weight", layer.shape, layer.rows) for layer in layers]
        biases = [Part(f"{layer.name}.bias", layer.shape[:1], layer.rows) for layer in layers]
        weight = self._kernels.pack(self._weights.read(weights, inputs))
        offset = self._weights.read(biases) if bias else None
        if inputs is not None and self._group.rank:
            offset = None  # the sum over ranks must count it once
        return Linear(self._kernels, weight, offset)

    def _vector(self, name: str, size: int) -> Tensor:
        return self._weights.read([Part(name, (size,), range(size))])

    def _rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope.table(self.positions, self._weights.device)
        return self._rope_tables[rope]
