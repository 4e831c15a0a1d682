"""The decoder of Gemma and GLM-4, in which each branch has a norm after it as well as before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import SandwichNorm
from trunkline.workers.layers.per_layer import PerLayerEmbeddings
from trunkline.workers.models.decoder import Layer, Mixer, Mlp, Model
from trunkline.workers.models.family import Family

# From the MLP's output and the stream, the whole branch's output.
Beside: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Norms(NamedTuple):
    """A family's names for those that follow each layer's `input_layernorm`."""

    after_attention: str
    before_mlp: str
    after_mlp: str
    offset: float = 0  # added to every norm's weights


@dataclass(frozen=True, slots=True)
class SandwichBlock:
    attention: Mixer
    middle: SandwichNorm
    mlp: Mlp
    beside: Beside | None
    end: SandwichNorm

    @property
    def mixers(self) -> Sequence[Mixer]:
        return [self.attention]

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Unlike other layers, it takes and gives the whole stream, and in `x` its norm."""
        assert residual is not None
        x, stream = self.middle(self.attention(x, batch), residual)
        x = self.mlp(x)
        return self.end(self.beside(x, stream) if self.beside else x, stream)


@dataclass(frozen=True)
class Sandwiches:
    """Builds one model's layers. Each ends with the next one's first norm, to share its kernel."""

    family: Family
    make: Factory
    norms: Norms

    def block(
        self, index: int, attention: Mixer, beside: Beside | None = None, scalar: str | None = None
    ) -> SandwichBlock:
        name, norms, make = f"model.layers.{index}", self.norms, self.make.at(index)
        names = f"{name}.{norms.after_attention}", f"{name}.{norms.before_mlp}"
        middle = make.sandwich_norm(names, self.family.rms_norm_eps, norms.offset)
        mlp, end = self.family.mlp(make, index), self.end(index, norms.after_mlp, scalar)
        return SandwichBlock(attention, middle, mlp, beside, end)

    def blocks(self) -> list[SandwichBlock]:
        family, layers = self.family, range(self.family.num_hidden_layers)
        return [self.block(index, family.attention(self.make.at(index), index)) for index in layers]

    def end(self, index: int, norm: str, scalar: str | None) -> SandwichNorm:
        """`scalar` is the tensor that then scales the stream."""
        family, following = self.family, f"model.layers.{index + 1}.input_layernorm"
        if index + 1 == family.num_hidden_layers:
            following = family.final_norm_name
        names = f"model.layers.{index}.{norm}", following
        make = self.make.at(index)
        return make.sandwich_norm(names, family.rms_norm_eps, self.norms.offset, scalar)


class SandwichModel(Model):
    def __init__(
        self,
        parts: Sandwiches,
        layers: Sequence[Layer],
        embedding_scale: float = 1,
        logit_cap: float | None = None,
        per_layer: PerLayerEmbeddings | None = None,
    ) -> None:
        family, make = parts.family, parts.make
        eps, offset = family.rms_norm_eps, parts.norms.offset
        first = make.at(0).norm("model.layers.0.input_layernorm", eps, offset)
        if make.layers and make.layers.start:
            first = make.norm(f"model.layers.{make.layers.start}.input_layernorm", eps, offset)
        vocabulary, scales = family.vocabulary(make.at(0)), (embedding_scale, 1, 1)
        super().__init__(vocabulary, layers, first, make.positions, *scales, make.layers)
        self._logit_cap = logit_cap
        self._per_layer = per_layer

    def forward(self, batch: ForwardBatch) -> Tensor:
        stream, _ = self._inputs(batch)
        inputs = self._per_layer.inputs(batch, stream) if self._per_layer else ()
        x, wanted = self._norm.apply(stream), []
        for index, layer in enumerate(self._layers, self._own.start):
            if index in batch.hidden_layers:
                wanted.append(stream.clone())
            x, stream = layer(x, stream, batch)
            if self._per_layer:
                x, stream = self._per_layer.branches[index](inputs[index], stream)
        if self._own.stop < self.depth:
            return stream
        return torch.cat([x, *wanted], dim=1) if wanted else x

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self._logit_cap
        return logits if cap is None else self._norm.kernels.soft_cap(logits, cap)
