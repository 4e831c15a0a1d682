"""Layers whose weights stay quantized, and the fused quantization of their inputs."""

from dataclasses import dataclass

from torch import Tensor

from trunkline.workers.kernels.interface import QuantKernels
from trunkline.workers.kernels.quant_weight import QuantActivation, QuantWeight
from trunkline.workers.parallel.group import Group


class QuantInput:
    """Where a norm leaves a quantized copy of its output, made in its own pass, for one weight.

    Model files hand on the plain tensor, which routers and adapters read too.
    """

    def __init__(self, kernels: QuantKernels, weight: QuantWeight, *, experts: bool) -> None:
        self._kernels = kernels
        self._weight = weight
        self._experts = experts
        self._left: tuple[Tensor, QuantActivation] | None = None

    def wanted(self, tokens: int) -> bool:
        return self._kernels.quantizes_input(self._weight, tokens, experts=self._experts)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        """`x` becomes the norm, and `residual` the sum."""
        self._left = x, self._kernels.add_norm(x, residual, weight, eps, self._weight)

    def take(self, x: Tensor) -> QuantActivation | None:
        left, self._left = self._left, None
        return left[1] if left is not None and left[0] is x else None


class QuantLinear:
    def __init__(self, kernels: QuantKernels, weight: QuantWeight, bias: Tensor | None) -> None:
        self.weight = weight
        self.input = QuantInput(kernels, weight, experts=False)
        self._kernels = kernels
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(self.input.take(x) or x, self.weight, self._bias, gated=False)

    def gated(self, x: Tensor) -> Tensor:
        return self._kernels.linear(self.input.take(x) or x, self.weight, self._bias, gated=True)

    def of_gate(self, x: Tensor) -> Tensor:
        """The layer's output for silu(first half of `x`) * second half."""
        quantized = self._kernels.gate(x, self.weight)
        return self._kernels.linear(quantized, self.weight, self._bias, gated=False)


@dataclass(frozen=True, slots=True)
class QuantMlp:
    """A gated MLP whose activation also quantizes, if its last product reads 8 bits."""

    gate_up: QuantLinear
    down: QuantLinear
    group: Group

    @property
    def input(self) -> QuantInput:
        return self.gate_up.input

    def __call__(self, x: Tensor) -> Tensor:
        if self.down.input.wanted(len(x)):
            return self.group.all_reduce(self.down.of_gate(self.gate_up(x)))
        return self.group.all_reduce(self.down(self.gate_up.gated(x)))
