"""Gives a skeleton our layers in place of those that they equal, and memory for the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.layers.attention import Heads, QkNorm, self_attention
from trunkline.workers.layers.factory import Adapt, Factory
from trunkline.workers.layers.parts import Linear
from trunkline.workers.layers.products import biases_of, projection
from trunkline.workers.layers.stacking import Cut, Stacked
from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.attention import Shape
from trunkline.workers.models.generic.model import GenericModel, RoutedExperts, by_rows
from trunkline.workers.models.generic.outline import Outline
from trunkline.workers.models.generic.patterns import Patterns, Rotary
from trunkline.workers.models.generic.sharding import Share
from trunkline.workers.models.generic.stored import as_read
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import feature_share
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part


@dataclass(frozen=True)
class Findings:
    """All that was learned of a model without its weights, for one rank."""

    context: int
    outline: Outline
    patterns: Patterns
    shapes: Sequence[Shape]  # of `outline.attentions`; unless it is fused, with the rank's heads
    shares: Mapping[str, Share]


class Assembly:
    def __init__(
        self, config: Any, found: Findings, weights: Allocator, group: Group, adapt: Adapt | None
    ) -> None:
        self._model = skeleton.build(config, weights.dtype)
        self._found = found
        self._weights = weights
        self._group = group
        self._adapt = adapt
        self._unplaced: dict[str, Tensor] = self._model.state_dict()
        self._tables: dict[str, Tensor] = {}

    def assemble(self) -> GenericModel:
        found, model, patterns = self._found, self._model, self._found.patterns
        for constant in skeleton.compute_constants(model, self._weights.device):
            self._weights.constant(constant)
        skeleton.use_attention(model, skeleton.UNMASKED)
        halves = skeleton.Halves(model, found.outline.body, found.outline.output)
        served = GenericModel(halves, found.outline, found.context, self._weights.dtype)
        for name, shape in zip(found.outline.attentions, found.shapes, strict=True):
            if name in patterns.attentions:
                self._fuse_attention(served, name, shape)
            else:
                served.add_attention(self._attention_layer(len(served.attention_layers), shape))
        for name, layers in patterns.mlps.items():
            gate = found.outline.products[f"{name}.{layers[0]}"]
            mlp = self._factory(gate.inputs).mlp(name, gate.outputs, bias=gate.bias, layers=layers)
            self._replace(name, by_rows(mlp))
        for name, (size, eps, offset) in patterns.norms.items():
            if not patterns.fuses(name):
                self._replace(name, by_rows(self._factory(size).norm(name, eps, offset).apply))
        for name in patterns.experts:
            self._replace(name, self._experts(name))
        self._tie_head()
        for name in found.outline.products:
            if f"{name}.weight" in self._unplaced:
                self._replace(name, by_rows(self._product(name)))
        for name, like in self._unplaced.items():
            skeleton.put(model, name, self._tensor(name, like))
        return served

    def _factory(self, hidden: int) -> Factory:
        return Factory(self._weights, self._group, hidden, self._found.context, 1, self._adapt)

    def _replace(self, name: str, forward: Callable[..., Any]) -> None:
        """Its tensors become empty, but still tell their type and device."""
        module, weights = self._model.get_submodule(name), self._weights
        module.forward = forward
        for key in module.state_dict(prefix=f"{name}."):
            empty = torch.empty(0, dtype=weights.dtype, device=weights.device)
            skeleton.put(self._model, key, empty)
            del self._unplaced[key]

    def _attention_layer(self, index: int, shape: Shape) -> AttentionLayer:
        sinks = None
        if shape.sinks:
            (heads,) = self._unplaced[shape.sinks].shape
            first = self._group.rank * shape.heads if shape.heads < heads else 0
            own = Part(shape.sinks, (heads,), range(first, first + shape.heads))
            sinks = self._weights.tensor([own], torch.float32)
        cache = CacheSpec(shape.kv_heads, shape.size, shape.window)
        return AttentionLayer(
            index, shape.heads, cache, shape.scale, sinks=sinks, soft_cap=shape.soft_cap
        )

    def _fuse_attention(self, served: GenericModel, name: str, shape: Shape) -> None:
        out, norm, rotary = self._found.patterns.attentions[name]
        q, last = (self._found.outline.products[f"{name}.{each}"] for each in ("q_proj", out))
        attention = self_attention(
            self._factory(q.inputs),
            name,
            len(served.attention_layers),
            Heads(shape.heads, shape.kv_heads, shape.size),
            rope=None,
            scale=shape.scale,
            soft_cap=shape.soft_cap,
            window=shape.window,
            qkv_bias=q.bias,
            out_bias=last.bias,
            qk_norm=QkNorm(norm.eps, offset=norm.offset) if norm else None,
            out_name=out,
        )
        layer = replace(attention.layer, rope=self._rope_table(rotary) if rotary else None)
        self._replace(name, served.add_fused_attention(replace(attention, layer=layer)))

    def _rope_table(self, rotary: Rotary) -> Tensor:
        given = [*rotary.args, *rotary.options.values()]
        key = repr([rotary.name, *(each for each in given if not isinstance(each, Tensor))])
        if key not in self._tables:
            positions = torch.arange(self._found.context, device=self._weights.device)
            self._tables[key] = self._weights.constant(rotary.table(self._model, positions))
        return self._tables[key]

    def _experts(self, name: str) -> RoutedExperts:
        gated, limit, gelu = self._found.patterns.experts[name]
        group, weights = self._group, self._weights
        count, hidden, size = self._unplaced[f"{name}.down_proj"].shape
        cut = Cut(count, size, hidden, 0, range(count), feature_share(size, group.rank, group.size))
        first = f"{name}.gate_up_proj" if gated else f"{name}.up_proj"
        experts = Stacked(first, f"{name}.down_proj", gated).allocate(weights, cut)
        return RoutedExperts(
            weights.kernels, replace(experts, limit=limit, gelu=gelu), group, weights.dtype
        )

    def _tie_head(self) -> None:
        """A head that is the embedding shares its memory. Every rank has all of both."""
        head, weights = self._model.get_output_embeddings(), self._weights
        for pair in self._model.all_tied_weights_keys.items():
            for tied, embedding in (pair, pair[::-1]):
                name = tied.removesuffix(".weight")
                product = self._found.outline.products.get(name)
                if product and self._model.get_submodule(name) is head:
                    layer = Part(name, product[:2], range(product.outputs))
                    parts = (replace(layer, name=each) for each in (embedding, tied))
                    table, matrix = weights.tied(*parts)
                    bias = weights.tensor(biases_of([layer])) if product.bias else None
                    self._replace(name, by_rows(Linear(weights.kernels, matrix, bias)))
                    skeleton.put(self._model, embedding, table)
                    del self._unplaced[embedding]
                    return

    def _product(self, name: str) -> Callable[[Tensor], Tensor]:
        product, share = self._found.outline.products[name], self._found.shares.get(name)
        part = Part(name, product[:2], range(product.outputs), transposed=product.transposed)
        if not product.by_token:  # such as the head: neither quantized as it loads nor adapted
            return projection(self._weights, [part], bias=product.bias)
        linear, group = (
            partial(self._factory(product.inputs).linear, bias=product.bias),
            self._group,
        )
        if share is None:
            return linear([part])
        if share.of_outputs:
            own = linear([replace(part, rows=share.features)])
            return (lambda x: group.all_gather(own(x))) if share.hidden_from_model else own
        own = linear([replace(part, columns=share.features)])
        if share.hidden_from_model:
            return lambda x: group.all_reduce(own(share.cut(x).contiguous()))
        return lambda x: group.all_reduce(own(x))

    def _tensor(self, name: str, like: Tensor) -> Tensor:
        shape = as_read(like.shape)
        whole = Part(name, shape, range(shape[-2:][0]))
        parts = [replace(whole, expert=at) for at in range(shape[0])] if shape[2:] else [whole]
        return self._weights.tensor(parts, like.dtype).view(like.shape)
