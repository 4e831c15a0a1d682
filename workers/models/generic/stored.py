"""A checkpoint's tensors under the names and in the shapes that transformers' model has."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from trunkline.shared.child import StartupError
from trunkline.workers.models.generic.skeleton import META
from trunkline.workers.weights.checkpoint import FLOATS, Listing, Part

_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


def as_read(shape: Sequence[int]) -> tuple[int, ...]:
    """Parts are of vectors, matrices and stacks of matrices."""
    return (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 3 else (*shape,) or (1,)


class ConvertedListing(Listing):
    """Most tensors are only renamed. Others, such as experts, pass transformers' conversions."""

    def __init__(self, stored: Listing, model: Any) -> None:
        super().__init__({})
        self.readable = stored.readable
        self._stored = stored
        self._model = model
        self._renamed: dict[str, str] = {}  # the stored name of each
        # A conversion goes by the name of its first result, and has patterns and stored names.
        self._sources: dict[str, list[tuple[str | None, str]]] = defaultdict(list)
        self._made_by: dict[str, str] = {}
        self._last: dict[str, Tensor] = {}
        rules, wanted = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {each: rule for rule in converters for each in rule.source_patterns}
        for key in sorted(stored.tensors, key=dot_natural_key):
            prefix, shape = model.base_model_prefix, stored.tensors[key].shape
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted and (pattern or shape != as_read(shape)):
                self._sources[name].append((pattern, key))
            else:
                self._renamed[name], self.tensors[name] = key, stored.tensors[key]
        for first, sources in self._sources.items():
            self._list(first, [key for _, key in sources])
        self._list_tied()

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        renamed = {}
        for part, target in zip(parts, targets, strict=True):
            if part.name in self._renamed:
                renamed[replace(part, name=self._renamed[part.name])] = target
                continue
            whole = self.read_stored(part.name, part.expert)
            rows = (whole.T if part.transposed else whole)[part.rows.start : part.rows.stop]
            target.copy_(rows[:, part.inputs.start : part.inputs.stop] if part.row_shape else rows)
        self._stored.read([*renamed], [*renamed.values()])

    def read_stored(self, name: str, expert: int | None = None) -> Tensor:
        if name in self._renamed:
            return self._stored.read_stored(self._renamed[name], expert)
        if name not in self._last:
            self._last.clear()  # a layer's experts take gigabytes
            self._last = self._convert(self._made_by[name], self._stored.read_stored)
        return self._last[name] if expert is None else self._last[name][expert]

    def _list(self, first: str, keys: list[str]) -> None:
        stored = self._stored.tensors
        for key in keys:
            self._stored.check(key, FLOATS, stored[key].shape)
        try:
            made = self._convert(first, lambda key: torch.empty(stored[key].shape, device=META))
        except (RuntimeError, LookupError, ValueError) as error:
            raise StartupError(
                f"transformers cannot make {first} of the checkpoint's tensors ({error})."
            ) from error
        for name, tensor in made.items():
            like = stored[keys[0]]
            size = tensor.numel() * _ITEM_BYTES[like.dtype]
            self.tensors[name] = replace(like, shape=(*tensor.shape,), size=size)
            self._made_by[name] = first

    def _list_tied(self) -> None:
        """Of tensors that are tied, one may stand for all. `Allocator.tied` sees to the head."""
        head = self._model.get_output_embeddings()
        heads = [f"{name}.weight" for name, each in self._model.named_modules() if each is head]
        for pair in self._model.all_tied_weights_keys.items():
            for name, other in () if {*pair} & {*heads} else (pair, pair[::-1]):
                if name not in self.tensors and other in self._renamed:
                    self._renamed[name] = self._renamed[other]
                    self.tensors[name] = self.tensors[other]

    def _convert(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        sources = self._sources[first]
        if (pattern := sources[0][0]) is None:
            made = {first: read(sources[0][1])}
        else:
            converter = copy.deepcopy(self._converters[pattern])
            for pattern, key in sources:
                converter.add_tensor(first, key, pattern, read(key))
            made = converter.convert(first, model=self._model, config=self._model.config)
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in made.items()}
        return {name: each.reshape(as_read(each.shape)) for name, each in tensors.items()}
