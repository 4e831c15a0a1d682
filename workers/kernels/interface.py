"""The operators that layers are built on. Inputs are contiguous and may be overwritten."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from torch import Tensor

from trunkline.workers.kernels.quant_weight import QuantActivation, QuantWeight, Stacks

Activation: TypeAlias = Literal["silu", "gelu"]  # GELU is its approximation by tanh


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its experts and their weights, in this order."""

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    # Experts are chosen by score plus the correction bias, from the `top_groups` best of `groups`
    # equal groups. A group is worth the sum of its `group_best` best.
    groups: int = 1
    top_groups: int = 1
    group_best: Literal[1, 2] = 1
    renormalize: bool = False  # the chosen scores, which are without the bias, to a sum of 1
    scale: float = 1.0  # the routed scaling factor; nothing after `route` applies it
    # Each token also gets these experts, numbered after the router's, with a weight of 1.
    shared: int = 0


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, stacked. Each gives down(gate * sigmoid(alpha * gate) * (up + up_offset))."""

    gate_up: Tensor | Stacks  # [experts, 2 * size, hidden] the gate's rows, then up's
    down: Tensor | Stacks  # [experts, hidden, size]
    gate_up_bias: Tensor | None = None  # [experts, 2 * size]
    down_bias: Tensor | None = None  # [experts, hidden]
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None  # first, gate is clamped from above and up on both sides
    gated: bool = True  # else `gate_up` has only up's rows, and each gives down(relu(up) ** 2)
    gelu: bool = False  # each gives down(gelu(gate) * up)


@dataclass(frozen=True, slots=True)
class Sequences:
    """Packed end to end. A graph is replayed with other `bounds`, so some may be empty."""

    bounds: Tensor  # int32 [sequences + 1] on the device: 0, then where each ends
    longest: int  # or any more than that


class QuantKernels(Protocol):
    """Products with weights that stay quantized."""

    def check(self, weight: QuantWeight) -> None:
        """Raises ValueError, with the reason why this device cannot multiply by it."""

    def quantizes_input(self, weight: QuantWeight, tokens: int, *, experts: bool) -> bool:
        """Whether a step of this size quantizes the inputs of this layer, or of these experts."""

    def linear(
        self, x: Tensor | QuantActivation, weight: QuantWeight, bias: Tensor | None, *, gated: bool
    ) -> Tensor:
        """As `Kernels.linear` or `gated_linear`. A plain `x` is kept, and quantized if need be."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, reader: QuantWeight
    ) -> QuantActivation:
        """Turns `residual` into the sum and `x` into its norm, and quantizes that for `reader`."""

    def gate(self, x: Tensor, reader: QuantWeight) -> QuantActivation:
        """`Kernels.gate`, quantized for `reader`."""


class Kernels(Protocol):
    quant: QuantKernels | None  # None: quantized weights are dequantized as they load

    def pack(self, weight: Tensor) -> Tensor:
        """An [out, in] weight in whatever form `linear` and `gated_linear` read fastest."""

    def unpack(self, weight: Tensor) -> Tensor:
        """The inverse of `pack`. Where graphs are captured, both return the tensor itself."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, in] -> [tokens, out]"""

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "silu"
    ) -> Tensor:
        """activation(gate) * up, where the weight's rows are the gate's and then up's."""

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """The GELU of `linear`, by tanh."""

    def gate(self, x: Tensor, activation: Activation = "silu") -> Tensor:
        """activation(first half of each row) * second half"""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm into a new tensor."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + residual`, and that sum."""

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        """Of `x`, or of `residual` once that has gained `x`, into a new tensor."""

    def sandwich_norm(
        self,
        x: Tensor,
        stream: Tensor,
        ending: Tensor,
        scale: Tensor | None,
        beginning: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """The stream gains the RMSNorm of `x`, and is scaled. Returns its own RMSNorm, and it.

        The weights of the first norm, the scale and those of the second are float32.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap)"""

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, gate_first: bool
    ) -> Tensor:
        """silu(gate) times the RMSNorm of each `group` features, or the norm of that product.

        `weight` is for all features, or for one group. `gate` may have gaps between its rows.
        """

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), which may have gaps too."""

    def rotate(self, x: Tensor, turns: Tensor) -> None:
        """RoPE in place, pairing the halves of each head. `x` may have gaps between its tokens.

        [tokens, heads, head_dim], float32 [tokens, head_dim]: cosines, then sines
        """

    def attend_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: Sequences,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """A token sees all of its own sequence, or those that are at most `window` away.

        [tokens, heads, head_dim] each, with like gaps between tokens -> [tokens, heads * head_dim].
        Rows past the last sequence get any values. A GPU needs a head_dim that 8 divides.
        """

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> int32 ids and float32 weights, both [tokens, top_k + shared]."""

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        quantized: QuantActivation | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its experts: [tokens, hidden] -> the same.

        A token names an expert at most once. An id outside the stack adds nothing. `x` is kept.
        `quantized` is `x` as the norm before has already quantized it.
        """
