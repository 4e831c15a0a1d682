"""The small layers that follow pooling. They compute in float32, whatever the model does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part

Stage: TypeAlias = Callable[[Tensor], Tensor]  # [texts, in] -> [texts, out]

# By the names of torch's classes.
ACTIVATIONS: Mapping[str, Stage] = {
    "GELU": functional.gelu,
    "Identity": lambda x: x,
    "ReLU": functional.relu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


def dense(weights: Allocator, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Stage:
    matrix = _whole(weights, f"{name}.weight", outputs, inputs)
    offset = _whole(weights, f"{name}.bias", outputs) if bias else None
    return partial(functional.linear, weight=matrix, bias=offset)


def head_norm(weights: Allocator, name: str, size: int, eps: float, *, bias: bool) -> Stage:
    scale = _whole(weights, f"{name}.weight", size)
    offset = _whole(weights, f"{name}.bias", size) if bias else None
    return lambda x: functional.layer_norm(x, (size,), scale, offset, eps)


def _whole(weights: Allocator, name: str, *shape: int) -> Tensor:
    return weights.tensor([Part(name, shape, range(shape[0]))], torch.float32)
