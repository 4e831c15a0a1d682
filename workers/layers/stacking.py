"""The ways in which checkpoints store a layer's experts, each mapped onto the kernels' stacks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

import torch

from trunkline.workers.kernels.interface import Experts
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part

_expert_part = partial(Part, quantizable=True)


@dataclass(frozen=True)
class Cut:
    """A layer's sizes, and the part of it that one rank holds."""

    count: int
    size: int
    hidden: int
    shared: int
    experts: range
    features: range

    def features_of(self, block: int) -> range:
        """This rank's rows or columns, in a tensor that holds blocks of `size` side by side."""
        start = block * self.size
        return range(start + self.features.start, start + self.features.stop)


class Layout(Protocol):
    def allocate(self, weights: Allocator, cut: Cut) -> Experts: ...


@dataclass(frozen=True)
class OneByOne:
    """Linear layers for each expert, and one wider MLP for all the shared experts.

    A checkpoint may also stack the routed experts, as transformers does in memory.
    """

    name: str
    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: Literal["never", "always", "by shape"] = "never"  # such a stack's matrices

    def allocate(self, weights: Allocator, cut: Cut) -> Experts:
        def parts(name: str, size: int, features: range, outputs: range) -> list[Part]:
            first = (f"{name}.{layer}.weight" for layer in (self.gate, self.up) if layer)
            return [
                *(_expert_part(each, (size, cut.hidden), features) for each in first),
                _expert_part(f"{name}.{self.down}.weight", (cut.hidden, size), outputs, features),
            ]

        routed, shared = f"{self.name}.experts", f"{self.name}.shared_experts"
        hidden, none, gated = range(cut.hidden), range(0), self.gate is not None
        others: list[str] = []
        if weights.stores(down := f"{routed}.down_proj"):
            up = f"{routed}.gate_up_proj" if gated else f"{routed}.up_proj"
            stacks = [self._oriented(weights, each) for each in _stacks(up, down, cut, gated)]
            held = _of_each(cut, *stacks)
        else:
            held = [parts(f"{routed}.{n}", cut.size, cut.features, hidden) for n in cut.experts]
            others = [f"{routed}.{n}" for n in range(cut.count) if n not in cut.experts]
        # A gated MLP is a sum over its features, so a wide one is several of the usual size.
        for block in range(cut.shared):
            held.append(parts(shared, cut.shared * cut.size, cut.features_of(block), hidden))
        experts = Experts(
            weights.experts("gate_up" if gated else "ungated", [each[:-1] for each in held]),
            weights.experts("down", [each[-1:] for each in held]),
            gated=gated,
        )
        weights.elsewhere([part for name in others for part in parts(name, cut.size, none, none)])
        return experts

    def _oriented(self, weights: Allocator, stack: Part) -> Part:
        swapped = replace(stack, transposed=True)
        if self.transposed == "by shape" and stack.shape != swapped.stored_shape:
            return swapped if weights.stored_shape(stack.name) == swapped.stored_shape else stack
        return swapped if self.transposed == "always" else stack


@dataclass(frozen=True)
class Stacked:
    """Two tensors that are already in the kernels' order."""

    gate_up: str
    down: str
    gated: bool = True

    def allocate(self, weights: Allocator, cut: Cut) -> Experts:
        *first, down = _stacks(self.gate_up, self.down, cut, self.gated)
        return Experts(
            weights.experts("gate_up" if self.gated else "ungated", _of_each(cut, *first)),
            weights.experts("down", _of_each(cut, down)),
            gated=self.gated,
        )


@dataclass(frozen=True)
class Interleaved:
    """gpt-oss's: stacked and transposed, with biases. The gate's and up's features alternate."""

    name: str
    alpha: float
    up_offset: float
    limit: float

    def allocate(self, weights: Allocator, cut: Cut) -> Experts:
        gate_up, down = f"{self.name}.gate_up_proj", f"{self.name}.down_proj"
        pairs = range(2 * cut.features.start, 2 * cut.features.stop)
        apart = torch.arange(len(pairs)).view(-1, 2).T.flatten()
        shape = cut.count, 2 * cut.size, cut.hidden
        both = _expert_part(gate_up, shape, pairs, row_order=apart, transposed=True)
        gate_up_bias = Part(f"{gate_up}_bias", shape[:2], cut.experts, pairs)
        down_bias = weights.tensor([Part(f"{down}_bias", (cut.count, cut.hidden), cut.experts)])
        return Experts(
            weights.experts("gate_up", _of_each(cut, both)),
            weights.experts("down", _of_each(cut, replace(_down(down, cut), transposed=True))),
            weights.derived(gate_up_bias, lambda bias: bias[:, apart]),
            down_bias if cut.features.start == 0 else None,  # the sum over ranks counts it once
            self.alpha,
            self.up_offset,
            self.limit,
        )


def _stacks(up: str, down: str, cut: Cut, gated: bool) -> list[Part]:
    """The gate's rows if there is one, then up's, then down's."""
    blocks = range(1 + gated)
    shape = cut.count, len(blocks) * cut.size, cut.hidden
    return [*(_expert_part(up, shape, cut.features_of(each)) for each in blocks), _down(down, cut)]


def _down(name: str, cut: Cut) -> Part:
    return _expert_part(name, (cut.count, cut.hidden, cut.size), range(cut.hidden), cut.features)


def _of_each(cut: Cut, *parts: Part) -> list[list[Part]]:
    """These parts of each matrix that the rank holds of a stack."""
    return [[replace(part, expert=expert) for part in parts] for expert in cut.experts]
