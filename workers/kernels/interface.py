"""The operators that layers are built on. Inputs are contiguous and may be overwritten."""

from typing import Protocol

from torch import Tensor


class Kernels(Protocol):
    def pack(self, weight: Tensor) -> Tensor:
        """An [out, in] weight in whatever form `linear` and `gated_linear` read fastest."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, in] -> [tokens, out]"""

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """silu(gate) * up, where the weight's rows are the gate's and then up's."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm into a new tensor."""

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + residual`, and that sum."""
