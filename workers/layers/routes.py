"""Notes the experts that each token of a step is routed to."""

import re

import torch
from torch import Tensor

_LAYER = re.compile(r"\.(\d+)\.")


class RouteLog:
    """Its tensor never moves, so a graph may write it. A dense layer's entries stay 0."""

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.top_k = 0  # until a layer has joined
        self.ids = torch.empty(0)  # int16 [a step's tokens, layers, top_k]

    def join(self, router: str, top_k: int) -> int:
        """The index of the layer whose router has this name."""
        self.top_k = max(self.top_k, top_k)
        return int(_LAYER.findall(router)[0])

    def reserve(self, tokens: int, device: torch.device) -> None:
        self.ids = torch.zeros((tokens, self.layers, self.top_k), dtype=torch.int16, device=device)

    def write(self, layer: int, ids: Tensor) -> None:
        """`ids` is [tokens, the layer's top_k]."""
        self.ids[: len(ids), layer, : ids.shape[1]] = ids
