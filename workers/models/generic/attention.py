"""Reads what a call of the attention interface asks for, and refuses what our kernels lack."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.workers.models.generic.skeleton import Asked, Mask, Unsupported

MOST_HEAD_SIZE = 512
# The mask says all of a window, and these others change nothing in transformers' own attention.
_UNDERSTOOD = frozenset(
    ("cache_position", "dropout", "position_ids", "s_aux", "scaling", "sliding_window", "softcap")
)


@dataclass(frozen=True)
class Shape:
    """Of one call."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: str | None  # the parameter's name

    @property
    def size(self) -> int:
        """Of a head in the cache, to which zeros pad Q, K and V."""
        return math.ceil(max(self.key_size, self.value_size) / 2) * 2


def check_options(name: str, asked: Asked) -> None:
    for option, value in asked.options.items():
        if option not in _UNDERSTOOD and not isinstance(value, bool | None):
            raise Unsupported(f"{name} gives its attention `{option}`, which ours lacks")


class Reader:
    def __init__(self, model: torch.nn.Module, context: int) -> None:
        self._names = {id(each): name for name, each in model.named_parameters()}
        self._context = context
        self._windows: dict[Mask, int | None] = {}

    def read(self, name: str, asked: Asked) -> Shape:
        """Of a call under DESCRIBED by the module of this name."""
        options = asked.options
        if not isinstance(asked.mask, Mask):
            raise Unsupported(f"{name} does not use one of transformers' causal masks")
        if asked.mask not in self._windows:
            self._windows[asked.mask] = self._window(name, asked.mask)
        sinks = options.get("s_aux")
        if sinks is not None and id(sinks) not in self._names:
            raise Unsupported(f"{name} computes its attention's sinks")
        (_, heads, _, size), scale = asked.q.shape, options.get("scaling")
        shape = Shape(
            heads,
            asked.k.shape[1],
            size,
            asked.v.shape[3],
            size**-0.5 if scale is None else float(scale),
            self._windows[asked.mask],
            options.get("softcap") or None,
            None if sinks is None else self._names[id(sinks)],
        )
        if shape.size > MOST_HEAD_SIZE:
            raise Unsupported(f"{name} has heads of {shape.size}, and {MOST_HEAD_SIZE} is the most")
        if asked.v.shape[1] != shape.kv_heads:
            raise Unsupported(f"{name} has unequal numbers of K and V heads")
        return shape

    def _window(self, name: str, mask: Mask) -> int | None:
        keys, zero, last = torch.arange(self._context), torch.tensor(0), self._context - 1
        window = int(mask.sees(zero, zero, torch.tensor(last), keys).expand_as(keys).sum())
        spread = torch.linspace(0, last, 12).long().tolist()
        for query in sorted({min(each, last) for each in (1, window - 1, window, *spread)}):
            seen = mask.sees(zero, zero, torch.tensor(query), keys).expand_as(keys)
            if seen[query + 1 :].any():
                raise Unsupported(f"in {name} a token sees those after it")
            if not seen.equal((keys <= query) & (keys > query - window)):
                raise Unsupported(
                    f"the mask of {name} is neither causal nor a sliding window (for attention in "
                    "chunks, make --context-length that of one chunk)"
                )
        return window if window < self._context else None


def attend_in_order(shape: Shape, asked: Asked) -> Tensor:
    """What our kernels would compute of this shape, if the tokens were one whole sequence."""
    k, v = (each.repeat_interleave(shape.heads // shape.kv_heads, 1) for each in (asked.k, asked.v))
    scores = asked.q @ k.mT * shape.scale
    if shape.soft_cap:
        scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
    places = torch.arange(k.shape[2])
    behind = places[:, None] - places
    scores.masked_fill_((behind < 0) | (behind >= (shape.window or len(places))), -math.inf)
    if shape.sinks:
        sinks = asked.options["s_aux"].view(1, -1, 1, 1).expand(-1, -1, len(places), 1)
        scores = torch.cat([scores, sinks], dim=3)
    return (scores.softmax(3)[..., : len(places)] @ v).transpose(1, 2).contiguous()
