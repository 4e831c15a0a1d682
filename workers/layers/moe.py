"""The mixture-of-experts layer of every sparse family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.interface import Experts, Kernels, Routing
from trunkline.workers.kernels.quant_weight import QuantWeight, Stacks
from trunkline.workers.layers.parts import GatedMlp, Projection, SquaredReluMlp
from trunkline.workers.layers.products import check_weight
from trunkline.workers.layers.quant import QuantInput, QuantMlp
from trunkline.workers.layers.stacking import Layout
from trunkline.workers.parallel.exchange import Exchange, Routed
from trunkline.workers.parallel.group import Group

DenseMlp: TypeAlias = GatedMlp | QuantMlp | SquaredReluMlp


class Narrowing(NamedTuple):
    """Experts may work on fewer features than the model has, between two linear layers."""

    size: int
    into: str
    back: str


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """What a family says about one layer."""

    experts: int  # routed ones that have weights
    size: int  # each expert's features
    layout: Layout
    routing: Routing
    router: str  # the name of its linear layer
    router_bias: bool = False
    float32_router: bool = False
    correction: str | None = None  # the name of a bias on the choice of experts
    gains: str | None = None  # the name of a factor on each expert's weight
    scales_input: bool = False  # a weight scales its expert's input, and not the output
    gelu: bool = False
    narrowing: Narrowing | None = None
    shared_gate: str | None = None  # the layer whose sigmoid scales the shared MLP
    zero_experts: int = 0  # each returns its input; numbered last, so not beside shared experts


def check_routing(routing: Routing, experts: int) -> None:
    per_group, rest = divmod(experts, routing.groups)
    if rest or routing.top_groups > routing.groups or per_group < routing.group_best:
        raise StartupError(
            f"config.json is wrong: {experts} experts cannot be chosen from the best "
            f"{routing.top_groups} of {routing.groups} equal groups."
        )
    if routing.top_k > (open_to := per_group * routing.top_groups):
        raise StartupError(
            f"config.json is wrong: each token needs {routing.top_k} experts, but may choose "
            f"from {open_to}."
        )


def check_experts(kernels: Kernels, mixture: Mixture, experts: Experts) -> None:
    matrices = [each for each in (experts.gate_up, experts.down) if isinstance(each, Stacks)]
    for weight in (stack.weight for each in matrices for stack in each.stacks):
        if isinstance(weight, QuantWeight):
            check_weight(kernels, weight, f"The experts of {mixture.router}")


def quant_input(kernels: Kernels, experts: Experts) -> QuantInput | None:
    """For the first stack that reads 8 bits. Any that wants them otherwise quantizes for itself."""
    if kernels.quant and isinstance(experts.gate_up, Stacks):
        for weight in (stack.weight for stack in experts.gate_up.stacks):
            if isinstance(weight, QuantWeight) and weight.activations == weight.element:
                return QuantInput(kernels.quant, weight, experts=True)
    return None


@dataclass(frozen=True, slots=True)
class Float32Linear:
    """For routers trained in float32, whose hundreds of logits would often tie in 16 bits."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight, self.bias)


@dataclass(frozen=True, slots=True)
class SharedMlp:
    """An MLP of its own size that every token passes. It gives this rank's term of the sum."""

    mlp: DenseMlp
    gate: Callable[[Tensor], Tensor] | None

    def __call__(self, x: Tensor) -> Tensor:
        out = self.mlp(x)
        return out if self.gate is None else out.mul_(self.gate(x).sigmoid_())


@dataclass(frozen=True, slots=True)
class Moe:
    kernels: Kernels
    mixture: Mixture
    router: Callable[[Tensor], Tensor]
    correction: Tensor | None  # float32 [experts]
    experts: Experts  # this rank's
    group: Group
    exchange: Exchange | None  # None where every rank has a part of every expert
    input: QuantInput | None  # None unless the experts read the norm's own output
    narrowing: tuple[Projection, Projection] | None
    shared: SharedMlp | None
    gains: Tensor | None  # float32 [experts]
    note_routes: Callable[[Tensor], None] | None = None  # told the ids of every token's experts

    def __call__(self, x: Tensor) -> Tensor:
        return self.mix(x, self.narrowing[0](x) if self.narrowing else x)

    def mix(self, x: Tensor, inputs: Tensor) -> Tensor:
        """The router and a shared MLP read `x`, and the experts `inputs`."""
        if self.exchange is not None:
            out = self._widen(self._exchanged(self.exchange, x, inputs))
            return out.add_(self.group.all_reduce(self.shared(x))) if self.shared else out
        routed, quantized = self._route(x, inputs), self.input.take(x) if self.input else None
        if self.note_routes:
            self.note_routes(self._chosen(routed, len(x)))
        out = self._widen(self._by_token(self.kernels.experts(*routed, self.experts, quantized)))
        out = self.group.all_reduce(out.add_(self.shared(x)) if self.shared else out)
        return self._add_zero_experts(out, routed)

    def _exchanged(self, exchange: Exchange, x: Tensor, inputs: Tensor) -> Tensor:
        """Every rank has all its group's tokens, and answers for an equal run of them."""
        tokens, width = inputs.shape
        own = self._own_run(x)
        routed = self._route(own, own if inputs is x else self._own_run(inputs))
        if self.note_routes:
            ids = self._chosen(routed, len(own))
            gathered = self.group.all_gather(ids.contiguous().view(1, -1))
            self.note_routes(gathered.view(-1, ids.shape[1])[:tokens])
        sent, spread = routed, self.group.spread
        if spread and (longest := -(-spread.tokens // self.group.size)) > len(own):
            sent = routed.padded(longest * len(routed.x) // len(own))
        arrived = exchange.dispatch(sent)
        out = exchange.combine(self.kernels.experts(*arrived, self.experts))[: len(routed.x)]
        out = self._add_zero_experts(self._by_token(out), routed)
        return self.group.all_gather(out.view(1, -1)).view(-1, width)[:tokens]

    def _own_run(self, x: Tensor) -> Tensor:
        if missing := -len(x) % self.group.size:
            x = functional.pad(x, (0, 0, 0, missing))
        return x.chunk(self.group.size)[self.group.rank]

    def _route(self, x: Tensor, inputs: Tensor) -> Routed:
        ids, weights = self.kernels.route(self.router(x), self.mixture.routing, self.correction)
        if self.gains is not None:
            weights *= self.gains.index_select(0, ids.flatten()).view_as(ids)
        if not self.mixture.scales_input:
            return Routed(inputs, ids, weights)
        # Each of a token's choices has its own input, and so goes on as a token.
        scaled = (inputs[:, None] * weights[..., None]).to(inputs.dtype).flatten(0, 1)
        return Routed(scaled, ids.view(-1, 1), weights.fill_(1).view(-1, 1))

    def _chosen(self, routed: Routed, tokens: int) -> Tensor:
        """[tokens, top_k] without the shared experts."""
        return routed.ids.view(tokens, -1)[:, : self.mixture.routing.top_k]

    def _by_token(self, out: Tensor) -> Tensor:
        choices = self.mixture.routing.top_k if self.mixture.scales_input else 1
        return out if choices == 1 else out.unflatten(0, (-1, choices)).sum(1)

    def _widen(self, out: Tensor) -> Tensor:
        return self.narrowing[1](out) if self.narrowing else out

    def _add_zero_experts(self, out: Tensor, routed: Routed) -> Tensor:
        if not self.mixture.zero_experts:
            return out
        weights = torch.where(routed.ids >= self.mixture.experts, routed.weights, 0)
        return out.addcmul_(routed.x, weights.sum(1, keepdim=True))
