"""Builds a tower's layers, and names the tensors that feed them.

A tower is small and bound by arithmetic, so every rank holds all of it, in plain numbers however it
is stored. Adapters leave it alone.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import torch
from msgspec import Struct
from torch import Tensor

from trunkline.workers.layers.encoder import EncoderAttention, EncoderMlp, HiddenAct
from trunkline.workers.layers.parts import Linear, Norm, Projection
from trunkline.workers.layers.products import biases_of, matrices_of
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.vision.interface import Mrope, TwoWay
from trunkline.workers.models.vision.tower import Patches, Patching, PatchTower
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part
from trunkline.workers.weights.parameters import Matrix, Plain
from trunkline.workers.weights.source import Source

_ALIGNMENT = 8  # values in 16 bytes, without which a GPU's fast kernels do not run

# Without bounds: msgspec crashes on a union of a bounded number and a tuple.
PerChannel: TypeAlias = float | tuple[float, float, float]


class Normalization(Struct, kw_only=True):
    """The fields of an image processor's config that a tower applies."""

    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: PerChannel = 0.5
    image_std: PerChannel = 0.5

    def __post_init__(self) -> None:
        if not self.affine().isfinite().all():
            raise ValueError("image_mean and image_std must be numbers, and the latter not 0")

    def affine(self) -> Tensor:
        """float32 [2, 3]: each channel's scale, then its shift."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        factor = self.rescale_factor if self.do_rescale else 1.0
        terms = [torch.tensor(factor).expand(3), -torch.tensor(mean).expand(3)]
        return torch.stack(terms) / torch.tensor(std)


class ClipNormalization(Normalization, kw_only=True):
    image_mean: PerChannel = (0.48145466, 0.4578275, 0.40821073)
    image_std: PerChannel = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, slots=True)
class AxialRope:
    """Half of a head's pairs turn by a patch's row, and the others by its column."""

    frequencies: Tensor  # float32 [2, head_dim / 4]

    def turns(self, places: Tensor) -> Tensor:
        """[patches, 2] -> float32 [patches, head_dim]"""
        angles = (places[:, :, None] * self.frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


class _Widened(Plain):
    """A matrix whose columns past those of its parts are zeros."""

    def __init__(self, parts: Sequence[Part], matrix: Tensor) -> None:
        stored, self._rest = matrix.tensor_split([parts[0].shape[1]], dim=1)
        super().__init__(parts, stored)
        self.nbytes = matrix.nbytes

    def fill(self, source: Source, names: Container[str]) -> None:
        super().fill(source, names)
        self._rest.zero_()


class TowerFactory:
    def __init__(self, weights: Allocator, normalization: Normalization) -> None:
        self.weights = weights
        self.kernels = weights.kernels
        self._normalization = normalization
        self._widest = 0  # a product's inputs and outputs together, for each patch
        self._row_patches = 1

    @contextmanager
    def merged(self, patches: int) -> Iterator[None]:
        """For the products that have one row for so many patches."""
        self._row_patches = patches
        yield
        self._row_patches = 1

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Linear:
        return self.fused([Part(name, (outputs, inputs), range(outputs))], bias=bias)

    def fused(self, layers: Sequence[Part], *, bias: bool, inputs: int | None = None) -> Linear:
        """Their rows, one below the other. Any more `inputs` than theirs count for nothing."""
        weights = self.weights
        shape = sum(len(layer.rows) for layer in layers), inputs or layers[0].shape[1]
        matrix = torch.empty(shape, dtype=weights.dtype, device=weights.device)
        weights.add(_Widened(matrices_of(layers), matrix))
        self._widest = max(self._widest, sum(matrix.shape) // self._row_patches)
        offset = weights.tensor(biases_of(layers)) if bias else None
        return Linear(self.kernels, Matrix(matrix), offset)

    def table(self, name: str, rows: int, columns: int) -> Tensor:
        return self.weights.tensor([Part(f"{name}.weight", (rows, columns), range(rows))])

    def norm(self, name: str, size: int, eps: float, offset: float = 0) -> Norm:
        part = Part(f"{name}.weight", (size,), range(size))
        return Norm(self.kernels, self.weights.derived(part, lambda weight: weight + offset), eps)

    def mlp(
        self,
        names: Sequence[str],  # the gate if there is one, up, and down
        sizes: tuple[int, int, int],  # inputs, between the layers, outputs
        activation: HiddenAct,
        *,
        bias: bool = True,
    ) -> EncoderMlp:
        (*first, last), (inputs, size, outputs) = names, sizes
        padded = size + -size % _ALIGNMENT
        up = self.fused([Part(name, (size, inputs), range(padded)) for name in first], bias=bias)
        down = self.fused([Part(last, (outputs, size), range(outputs))], bias=bias, inputs=padded)
        return EncoderMlp(self.kernels, up, activation, down, gated=len(first) > 1)

    def qkv(self, name: str, size: int, *, bias: bool) -> Linear:
        layers = [Part(f"{name}.{x}_proj", (size, size), range(size)) for x in "qkv"]
        return self.fused(layers, bias=bias)

    def attention(
        self, qkv: Projection, out: Projection, heads: int, size: int
    ) -> EncoderAttention:
        """`size` is that of all heads together."""
        _check_head_dim(size / heads)
        return EncoderAttention(self.kernels, qkv, out, heads)

    def rope(self, theta: float, head_dim: int, *, alternates: bool = False) -> AxialRope:
        """Rows and columns have the same frequencies, unless they take them in turns."""
        _check_head_dim(head_dim)
        spectrum = torch.pow(theta, torch.arange(0, head_dim, 2) / head_dim).reciprocal()
        by_axis = torch.stack([spectrum[::2], spectrum[alternates::2]])
        return AxialRope(self.constant(by_axis))

    def constant(self, tensor: Tensor) -> Tensor:
        return self.weights.constant(tensor.to(self.weights.device))

    def tower(
        self,
        network: Callable[[Patches], Tensor],
        patching: Patching,
        image_token: int,
        width: int,
        *,
        mrope: Mrope | None = None,
        two_way: TwoWay = "none",
    ) -> PatchTower:
        scale, shift = self.constant(self._normalization.affine()[:, :, None])
        dtype, pixels = self.weights.dtype, 3 * patching.size**2
        # The pixels in several types; an MLP's terms beside the stream; the outputs, and a copy.
        values = 3 * self._widest + 2 * width // patching.merge**2
        patch_bytes = 16 * pixels + values * dtype.itemsize
        return PatchTower(
            network, patching, scale, shift, dtype, image_token, width, patch_bytes, mrope, two_way
        )


def _check_head_dim(size: float) -> None:
    if size % _ALIGNMENT:
        raise ValueError(f"its heads' size is {size:g}, not a multiple of {_ALIGNMENT}")
