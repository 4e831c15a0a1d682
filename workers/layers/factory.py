"""Builds layers, and names the tensors that feed them. Sharding happens here, unseen by models."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from trunkline.workers.layers.moe import (
    DenseMlp,
    Float32Linear,
    Mixture,
    Moe,
    SharedMlp,
    check_experts,
    check_routing,
    quant_input,
)
from trunkline.workers.layers.parts import (
    GatedMlp,
    GeluMlp,
    Linear,
    Norm,
    Projection,
    SandwichNorm,
    SquaredReluMlp,
    VocabLayers,
)
from trunkline.workers.layers.products import Reorder, biases_of, matrices_of, projection, reordered
from trunkline.workers.layers.quant import QuantInput, QuantLinear, QuantMlp
from trunkline.workers.layers.rope import Rope, Temperature
from trunkline.workers.layers.routes import RouteLog
from trunkline.workers.layers.stacking import Cut
from trunkline.workers.parallel.exchange import AllToAll
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import (
    expert_share,
    feature_share,
    vocabulary_share,
)
from trunkline.workers.weights.allocator import Allocator, OtherStages
from trunkline.workers.weights.checkpoint import Part

# Wraps a projection whose outputs are these layers' rows, one below the other, then reordered.
# Those of another stage's projection have no rows.
Adapt: TypeAlias = Callable[[Projection, Sequence[Part], Reorder | None], Projection]


class Factory:
    def __init__(
        self,
        weights: Allocator,
        group: Group,
        hidden_size: int,
        positions: int,
        ep_groups: int,
        adapt: Adapt | None = None,
        routes: RouteLog | None = None,
        layers: range | None = None,
    ) -> None:
        self.layers = layers  # of this rank's stage. None: all
        self.positions = positions  # that the model must serve
        self.weights = self._own = weights
        self._kernels = weights.kernels
        self.group = group
        self.hidden = hidden_size
        self._ep_groups = ep_groups
        self._adapt = adapt
        self._routes = routes
        self._tables: dict[Rope | Temperature, Tensor] = {}

    def at(self, layer: int) -> "Factory":
        """For this layer's parts. Every stage builds all, but those of others have no memory."""
        if self.layers is None or layer in self.layers:
            return self
        other = copy(self)
        other.weights = OtherStages(self._own)
        return other

    def norm(self, name: str, eps: float, offset: float = 0) -> Norm:
        """It multiplies by its weight plus `offset`."""
        return Norm(self._kernels, self.norm_weight(name, self.hidden, offset), eps)

    def sandwich_norm(
        self, names: tuple[str, str], eps: float, offset: float = 0, scalar: str | None = None
    ) -> SandwichNorm:
        """The norm that ends one branch, and the one that begins the next."""
        ending, beginning = (
            self.norm_weight(name, self.hidden, offset, torch.float32) for name in names
        )
        scale = self.vector(scalar, 1, torch.float32) if scalar else None
        return SandwichNorm(self._kernels, ending, scale, beginning, eps)

    def norm_weight(
        self, name: str, size: int, offset: float = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        part = Part(f"{name}.weight", (size,), range(size))
        if offset:
            return self.weights.derived(part, lambda weight: weight + offset, dtype)
        return self.weights.tensor([part], dtype)

    def table(self, of: Rope | Temperature) -> Tensor:
        """A row for each position. Layers that ask for the same one share it."""
        if of not in self._tables:
            self._tables[of] = self._own.constant(of.table(self.positions, self._own.device))
        return self._tables[of]

    def moe(self, mixture: Mixture, shared_mlp: DenseMlp | None = None) -> Moe:
        count, shared, ep_groups = mixture.experts, mixture.routing.shared, self._ep_groups
        choices = count + mixture.zero_experts
        check_routing(mixture.routing, choices)
        holders, spread = self.group, self.group.spread
        if spread:  # with more EP groups than experts, they merge
            holders, most = spread.ranks, min(spread.ep_groups, count)
            ep_groups = max(n for n in range(1, most + 1) if spread.ep_groups % n == 0)
        own = expert_share(count, holders.rank, holders.size, ep_groups)
        features = feature_share(mixture.size, own.member, own.members)
        width, narrowing = self.hidden, None
        if mixture.narrowing:
            width, into, back = mixture.narrowing
            narrowing = (
                self.whole_linear(into, width, self.hidden),
                self.whole_linear(back, self.hidden, width),
            )
        cut = Cut(count, mixture.size, width, shared, own.experts, features)

        gate = Part(mixture.router, (choices, self.hidden), range(choices))
        router = self._router(gate, mixture.router_bias, mixture.float32_router)
        correction = gains = exchange = None
        if mixture.correction:
            correction = self.vector(mixture.correction, choices, torch.float32)
        if mixture.gains:
            gains = self.vector(mixture.gains, choices, torch.float32)
        if ep_groups > 1 or spread:
            exchange = AllToAll(holders, ep_groups, count, shared, self.weights.device)
        if spread:
            spread.token_bytes = max(spread.token_bytes, _exchange_bytes(mixture, width, features))
        experts = replace(mixture.layout.allocate(self.weights, cut), gelu=mixture.gelu)
        check_experts(self._kernels, mixture, experts)
        as_normed = not (exchange or narrowing or mixture.scales_input)
        reader = quant_input(self._kernels, experts) if as_normed else None
        beside = self._shared_mlp(shared_mlp, mixture.shared_gate) if shared_mlp else None
        log, top_k = self._routes, mixture.routing.top_k
        note_routes = partial(log.write, log.join(mixture.router, top_k)) if log else None
        return Moe(
            self._kernels, mixture, router, correction, experts, self.group, exchange, reader,
            narrowing, beside, gains, note_routes,
        )  # fmt: skip

    def mlp(
        self,
        name: str,
        size: int,
        *,
        bias: bool = False,
        layers: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> GatedMlp | QuantMlp:
        own = feature_share(size, self.group.rank, self.group.size)
        gate_up = [Part(f"{name}.{layer}", (size, self.hidden), own) for layer in layers[:2]]
        down = self.to_hidden(f"{name}.{layers[2]}", size, own, bias)
        return self._gated_mlp(gate_up, down, bias)

    def gelu_mlp(self, name: str, size: int) -> GeluMlp:
        own = feature_share(size, self.group.rank, self.group.size)
        layers = [Part(f"{name}.{x}_proj", (size, self.hidden), own) for x in ("gate", "up")]
        gate_up, reader = self.reader(layers, bias=False)
        down = self.to_hidden(f"{name}.down_proj", size, own, bias=False)
        return GeluMlp(self._kernels, gate_up, down, self.group, reader)

    def squared_relu_mlp(self, name: str, size: int) -> SquaredReluMlp:
        own = feature_share(size, self.group.rank, self.group.size)
        up, reader = self.reader([Part(f"{name}.up_proj", (size, self.hidden), own)], bias=False)
        down = self.to_hidden(f"{name}.down_proj", size, own, bias=False)
        return SquaredReluMlp(up, down, self.group, reader)

    def fused_mlp(self, gate_up_name: str, down_name: str, size: int) -> GatedMlp | QuantMlp:
        """For checkpoints that store the gate's rows and then up's in one tensor."""
        own = feature_share(size, self.group.rank, self.group.size)
        gate = Part(gate_up_name, (2 * size, self.hidden), own)
        up = Part(gate_up_name, gate.shape, range(size + own.start, size + own.stop))
        down = self.to_hidden(down_name, size, own, bias=False)
        return self._gated_mlp([gate, up], down, bias=False)

    def vocabulary(self, embedding_name: str, head_name: str, size: int, tied: bool) -> VocabLayers:
        own = vocabulary_share(size, self.group.rank, self.group.size)
        layers = [Part(name, (size, self.hidden), own) for name in (embedding_name, head_name)]
        parts = matrices_of(layers)
        if tied:
            embedding, head = self.weights.tied(*parts)
            return VocabLayers(size, own, embedding, Linear(self._kernels, head, None), self.group)
        logits = projection(self.weights, layers[1:], bias=False)
        return VocabLayers(size, own, self.weights.tensor(parts[:1]), logits, self.group)

    def whole_linear(self, name: str, outputs: int, inputs: int) -> Projection:
        """Every rank has all of it."""
        return self.linear([Part(name, (outputs, inputs), range(outputs))], bias=False)

    def to_hidden(self, name: str, inputs: int, own: range, bias: bool) -> Projection:
        """A layer that reads this rank's features. The ranks' outputs sum to the whole."""
        return self.linear([Part(name, (self.hidden, inputs), range(self.hidden), own)], bias)

    def linear(
        self, layers: Sequence[Part], bias: bool, reorder: Reorder | None = None
    ) -> Projection:
        return self.reader(layers, bias, reorder)[0]

    def reader(
        self, layers: Sequence[Part], bias: bool, reorder: Reorder | None = None
    ) -> tuple[Projection, QuantInput | None]:
        """Some outputs of the named layers as one product, and where a norm may leave its input."""
        parts = [replace(layer, quantizable=True) for layer in layers]
        if bias and layers[0].columns is not None and self.group.rank:
            bias = False  # the sum over ranks must count it once
            self.weights.elsewhere([replace(part, rows=range(0)) for part in biases_of(parts)])
        product = projection(
            self.weights, reordered(parts, reorder) if reorder else parts, bias=bias
        )
        reader = product.input if isinstance(product, QuantLinear) else None
        if self._adapt and self.weights is not self._own:
            layers = [replace(layer, rows=range(0)) for layer in layers]
        return product if self._adapt is None else self._adapt(product, layers, reorder), reader

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.tensor([Part(name, (size,), range(size))], dtype)

    def _gated_mlp(self, layers: list[Part], down: Projection, bias: bool) -> GatedMlp | QuantMlp:
        gate_up, reader = self.reader(layers, bias)
        if isinstance(gate_up, QuantLinear) and isinstance(down, QuantLinear):
            return QuantMlp(gate_up, down, self.group)
        return GatedMlp(gate_up, down, self.group, reader)

    def _shared_mlp(self, mlp: DenseMlp, gate_name: str | None) -> SharedMlp:
        gate = None
        if gate_name:
            gate = self._router(Part(gate_name, (1, self.hidden), range(1)), False, False)
        return SharedMlp(replace(mlp, group=Group.single()), gate)  # the mixture sums over ranks

    def _router(self, gate: Part, bias: bool, float32: bool) -> Callable[[Tensor], Tensor]:
        weights, parts, biases = self.weights, matrices_of([gate]), biases_of([gate])
        if float32:
            matrix = weights.tensor(parts, torch.float32)
            return Float32Linear(matrix, weights.tensor(biases, torch.float32) if bias else None)
        return Linear(
            self._kernels, weights.matrix(parts), weights.tensor(biases) if bias else None
        )


def _exchange_bytes(mixture: Mixture, width: int, features: range) -> int:
    """For a token that arrives: five copies in transit, and each expert's two results."""
    choices = mixture.routing.top_k + mixture.routing.shared
    copies = 5 * (mixture.routing.top_k if mixture.scales_input else 1)
    return 2 * (copies * width + choices * (width + len(features)))
