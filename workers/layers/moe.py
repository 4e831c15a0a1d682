"""The mixture-of-experts layer of every sparse family."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shared.child import StartupError
from workers.kernels.interface import Experts, Kernels, Routing
from workers.kernels.packed import Packed
from workers.kernels.stacks import Stacks
from workers.layers.packed import RoundedInput
from workers.layers.stacking import Layout
from workers.parallel.exchange import Exchange, Routed
from workers.parallel.group import Group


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
    corrected: str | None = None  # the name of the layer that holds a correction bias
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
        if kernels.packed and isinstance(weight, Packed):
            try:
                kernels.packed.check(weight)
            except ValueError as error:
                raise StartupError(
                    f"The experts of {mixture.router} cannot be served: {error}."
                ) from error


def rounded_input(kernels: Kernels, experts: Experts) -> RoundedInput | None:
    """For the first stack that reads 8 bits. Any that wants them otherwise rounds for itself."""
    if kernels.packed and isinstance(experts.gate_up, Stacks):
        for weight in (stack.weight for stack in experts.gate_up.stacks):
            if isinstance(weight, Packed) and weight.activations == weight.element:
                return RoundedInput(kernels.packed, weight, experts=True)
    return None


@dataclass(frozen=True, slots=True)
class Float32Linear:
    """For routers trained in float32, whose hundreds of logits would often tie in 16 bits."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight, self.bias)


@dataclass(frozen=True, slots=True)
class Moe:
    kernels: Kernels
    mixture: Mixture
    router: Callable[[Tensor], Tensor]
    correction: Tensor | None  # float32 [experts]
    experts: Experts  # this rank's
    group: Group
    exchange: Exchange | None  # None where every rank has a part of every expert
    input: RoundedInput | None  # None with an exchange, whose tokens travel in 16 bits

    def __call__(self, x: Tensor) -> Tensor:
        if self.exchange is None:
            routed, rounded = self._route(x), self.input.take(x) if self.input else None
            out = self.group.all_reduce(self.kernels.experts(*routed, self.experts, rounded))
            return self._add_zero_experts(out, routed)

        # Every rank has all the tokens, and answers for an equal run of them.
        tokens, hidden = x.shape
        if missing := -tokens % self.group.size:
            x = functional.pad(x, (0, 0, 0, missing))
        routed = self._route(x.chunk(self.group.size)[self.group.rank])
        arrived = self.exchange.dispatch(routed)
        out = self.exchange.combine(self.kernels.experts(*arrived, self.experts))
        out = self._add_zero_experts(out, routed)
        return self.group.all_gather(out.view(1, -1)).view(-1, hidden)[:tokens]

    def _route(self, x: Tensor) -> Routed:
        return Routed(x, *self.kernels.route(self.router(x), self.mixture.routing, self.correction))

    def _add_zero_experts(self, out: Tensor, routed: Routed) -> Tensor:
        if not self.mixture.zero_experts:
            return out
        weights = torch.where(routed.ids >= self.mixture.experts, routed.weights, 0)
        return out.addcmul_(routed.x, weights.sum(1, keepdim=True))
