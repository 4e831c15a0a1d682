"""Per-layer embeddings: each token brings a short vector to every layer, which the stream gates."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Norm, Projection, SandwichNorm, look_up
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import vocabulary_share
from trunkline.workers.weights.checkpoint import Part


@dataclass(frozen=True, slots=True)
class Branch:
    """A layer's last. It is small, so every rank has all of it."""

    gate: Projection
    out: Projection
    end: SandwichNorm

    def __call__(self, inputs: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.gelu(self.gate(stream), approximate="tanh").mul_(inputs)
        return self.end(self.out(x), stream)


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddings:
    table: Tensor  # [share, layers * size]
    share: range  # this rank's tokens
    projection: Projection  # of the ordinary embedding, to as many values
    norm: Norm
    branches: Sequence[Branch]
    group: Group
    padding: int  # the token whose vectors an image's tokens bring

    def inputs(self, batch: ForwardBatch, embedded: Tensor) -> Sequence[Tensor]:
        """[tokens, size] for each layer."""
        size, tokens = len(self.norm.weight), batch.tokens
        if batch.images is not None:
            tokens = tokens.masked_fill(batch.images.index >= 0, self.padding)
        own = look_up(tokens, self.table, self.share, self.group).view(-1, size)
        total = self.norm.apply(self.projection(embedded).view(-1, size)).add_(own, alpha=size**0.5)
        return total.mul_(0.5**0.5).view(len(tokens), -1, size).unbind(1)


def per_layer_embeddings(
    make: Factory, tokens: int, size: int, eps: float, ends: Sequence[SandwichNorm], padding: int
) -> PerLayerEmbeddings:
    """`ends` has the norms that follow each layer's branch."""
    width, share = len(ends) * size, vocabulary_share(tokens, make.group.rank, make.group.size)
    branches = [
        Branch(
            make.whole_linear(f"model.layers.{index}.per_layer_input_gate", size, make.hidden),
            make.whole_linear(f"model.layers.{index}.per_layer_projection", make.hidden, size),
            end,
        )
        for index, end in enumerate(ends)
    ]
    weight = make.norm_weight("model.per_layer_projection_norm", size)
    return PerLayerEmbeddings(
        make.weights.tensor([Part("model.embed_tokens_per_layer.weight", (tokens, width), share)]),
        share,
        make.whole_linear("model.per_layer_model_projection", width, make.hidden),
        Norm(make.weights.kernels, weight, eps * make.hidden),  # as of its input / sqrt(hidden)
        branches,
        make.group,
        padding,
    )
