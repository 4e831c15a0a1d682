"""Some layers' rows as one projection: plain, quantized, or some of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.layers.parts import Linear, Projection, SideBySide
from trunkline.workers.layers.quant import QuantLinear
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part

Reorder: TypeAlias = Callable[[Tensor], None]  # permutes a tensor's first dimension, in place


def matrices_of(layers: Sequence[Part]) -> list[Part]:
    return [replace(layer, name=f"{layer.name}.weight") for layer in layers]


def biases_of(layers: Sequence[Part]) -> list[Part]:
    return [
        Part(f"{layer.name}.bias", layer.shape[:1], layer.rows, row_order=layer.row_order)
        for layer in layers
    ]


def reordered(layers: Sequence[Part], reorder: Reorder) -> list[Part]:
    """`reorder` takes all the layers' rows, and keeps each within its layer."""
    heights = [len(layer.rows) for layer in layers]
    order = torch.arange(sum(heights))
    reorder(order)
    return [
        replace(layer, row_order=rows - rows.min())
        for layer, rows in zip(layers, order.split_with_sizes(heights), strict=True)
    ]


def projection(weights: Allocator, layers: Sequence[Part], *, bias: bool) -> Projection:
    kernels, products = weights.kernels, list[Projection]()
    for run, weight in weights.products(matrices_of(layers)):
        offset = weights.tensor(biases_of(layers[run])) if bias else None
        if isinstance(weight, QuantWeight):
            assert kernels.quant is not None
            check_weight(kernels, weight, layers[0].name)
            products.append(QuantLinear(kernels.quant, weight, offset))
        else:
            products.append(Linear(kernels, weight, offset))
    return products[0] if len(products) == 1 else SideBySide(kernels, tuple(products))


def check_weight(kernels: Kernels, weight: QuantWeight, name: str) -> None:
    assert kernels.quant is not None
    try:
        kernels.quant.check(weight)
    except ValueError as error:
        raise StartupError(f"{name} cannot be served: {error}.") from error
