"""Chooses each parameter's layout from a source's index and config, and allocates it.

A GPU keeps projections and experts quantized. The CPU, which is the reference, dequantizes them.
Three choices depend on numbers, and read just those: whether zero points are as symmetric as
declared, the groups of act-order, and whether a head that is stored beside its embedding is tied.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kernels.quant_weight import QuantWeight, Role, Stack, Stacks
from trunkline.workers.weights.checkpoint import Part
from trunkline.workers.weights.parameters import (
    CacheScales,
    Converted,
    Derived,
    Matrix,
    Parameter,
    Parameters,
    Plain,
    Prepacked,
    Quantized,
    Tied,
)
from trunkline.workers.weights.quantization.packing import Shard, empty_weight, same_order
from trunkline.workers.weights.quantization.weight import to_fp8
from trunkline.workers.weights.source import Source

Member: TypeAlias = Sequence[Part]  # one expert's matrix: whole, or the gate's rows and up's

# The scales of an FP8 cache's K and V, after the attention's own name.
_CACHE_SCALES = (
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("attn.k_scale", "attn.v_scale"),
    ("kv_scale", "kv_scale"),  # AutoFP8
    ("k_proj.output_scale", "v_proj.output_scale"),  # early llm-compressor
)


class Allocator:
    """What it returns holds no numbers until `parameters` is filled."""

    def __init__(
        self,
        source: Source,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        ignores: Callable[[str], bool],
    ) -> None:
        self.parameters = Parameters(ignores)
        self.kernels = kernels
        self.dtype = dtype
        self.device = device
        self._source = source

    def stores(self, name: str) -> bool:
        return name in self._source

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        stored = self._source.stored.tensors.get(name)
        return stored.shape if stored else None

    def add(self, parameter: Parameter) -> None:
        parameter.check(self._source, {part.name for part in parameter.parts})
        self.parameters.add(parameter)

    def tensor(self, parts: Sequence[Part], dtype: torch.dtype | None = None) -> Tensor:
        """The parts as plain numbers, one below the other."""
        tensor = self._empty(parts, dtype)
        self.add(Plain(parts, tensor, via_fp8=self._converts(parts)))
        return tensor

    def columns(self, parts: Sequence[Part]) -> Tensor:
        """As `tensor`, transposed."""
        tensor = self._empty(parts).T.contiguous()
        self.add(Plain(parts, tensor.T))
        return tensor

    def derived(
        self, part: Part, derive: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """`derive` keeps the shape."""
        tensor = self._empty([part], dtype)
        self.add(Derived(part, tensor, derive))
        return tensor

    def matrix(self, parts: Sequence[Part]) -> Matrix:
        matrix = Matrix(self._empty(parts))
        self.add(Prepacked(parts, matrix, self.kernels, via_fp8=self._converts(parts)))
        return matrix

    def products(self, parts: Sequence[Part]) -> Iterator[tuple[slice, Matrix | QuantWeight]]:
        """For each run of parts that one kernel can multiply. Nearly always, one has them all."""
        ends = [at for at in range(1, len(parts)) if not self._alike(parts[at - 1], parts[at])]
        for run in map(slice, [0, *ends], [*ends, len(parts)]):
            yield run, self._quant_weight(parts[run], None) or self.matrix(parts[run])

    def experts(self, role: Role, members: Sequence[Member]) -> Tensor | Stacks:
        """Sorts the experts, each stored in its own way, into as few stacks as kernels can take."""
        shape = len(members), sum(len(part.rows) for part in members[0]), len(members[0][0].inputs)
        if all(self._alike(each[0], each[-1]) for each in members):
            stacks = self._stacks(role, members)
        else:
            stacks = self._stacks("gate", [each[:1] for each in members])
            stacks += self._stacks("up", [each[1:] for each in members])
        match stacks:
            case [Stack(weight=Tensor() as plain)]:
                return plain.view(shape)
        return Stacks(shape, tuple(stacks))

    def constant(self, tensor: Tensor) -> Tensor:
        """Counts the memory of a tensor that follows from the config."""
        self.add(Parameter((), tensor.nbytes))
        return tensor

    def elsewhere(self, parts: Sequence[Part]) -> None:
        """Tensors of which this rank holds no rows. They are checked, and count as used."""
        if parts:
            self.add(Plain(parts, self._empty(parts)))

    def tied(self, embedding: Part, head: Part) -> tuple[Tensor, Matrix]:
        if self._parted(embedding, head):
            return self.tensor([embedding]), self.matrix([head])
        table = self._empty([embedding])
        matrix = Matrix(table)
        self.add(Tied([embedding, head], table, matrix, self.kernels))
        return table, matrix

    def cache_scales(self, attention: str, kv_heads: int, own: range) -> Tensor | None:
        """float32 [2, own heads], if a quantized checkpoint has them."""
        for suffixes in _CACHE_SCALES if self._source.quantized else ():
            parts = [Part(f"{attention}.{suffix}", (kv_heads,), own) for suffix in suffixes]
            if all(part.name in self._source for part in parts):
                scales = self._empty(parts, torch.float32).view(2, -1)
                self.add(CacheScales(parts, scales))
                return scales
        return None

    def _parted(self, embedding: Part, head: Part) -> bool:
        """Fine-tuning may have parted the two without a change to the config."""
        if embedding.name not in self._source or head.name not in self._source:
            return False
        for part in (embedding, head):
            self._source.check(part)
        return not self._source.equal(embedding, head, self._empty([embedding], rows=0))

    def _stacks(self, role: Role, members: Sequence[Member]) -> list[Stack]:
        kinds: dict[object, list[int]] = defaultdict(list)
        for index, member in enumerate(members):
            shard = self._shard(member[0])
            kinds[shard and shard.kind].append(index)
        stacks = []
        for own in kinds.values():
            parts = [part for index in own for part in members[index]]
            weight = self._quant_weight(parts, len(own)) or self.tensor(parts)
            indices = torch.tensor(own, dtype=torch.int32, device=self.device)
            stacks.append(Stack(role, indices, weight))
        return stacks

    def _quant_weight(self, parts: Sequence[Part], members: int | None) -> QuantWeight | None:
        """None if these parts, which are alike, are held as plain numbers."""
        if shards := [shard for part in parts if (shard := self._shard(part))]:
            weight = empty_weight(shards, members, self.dtype, self.device)
            self.add(Quantized(parts, weight))
        elif self.kernels.quant and self._converts(parts):
            rows, inputs = sum(len(part.rows) for part in parts), len(parts[0].inputs)
            shard = Shard(to_fp8(torch.empty(0, inputs)), range(rows), range(inputs))
            weight = empty_weight([shard], members, self.dtype, self.device)
            self.add(Converted(parts, weight, self.dtype))
        else:
            return None
        return weight

    def _shard(self, part: Part) -> Shard | None:
        return self._source.shard(part) if self.kernels.quant else None

    def _alike(self, one: Part, other: Part) -> bool:
        ours, theirs = self._shard(one), self._shard(other)
        if ours is None or theirs is None:
            return ours is theirs
        return ours.kind == theirs.kind and same_order(ours.order, theirs.order)

    def _converts(self, parts: Sequence[Part]) -> bool:
        return self._source.converts and parts[0].quantizable

    def _empty(
        self, parts: Sequence[Part], dtype: torch.dtype | None = None, rows: int | None = None
    ) -> Tensor:
        shape = sum(len(part.rows) for part in parts) if rows is None else rows, *parts[0].row_shape
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


class OtherStages(Allocator):
    """For layers that this rank never runs. It learns their names, and reads and holds nothing."""

    def __init__(self, own: Allocator) -> None:
        self.parameters, self.kernels, self.dtype = own.parameters, own.kernels, own.dtype
        self.device = torch.device("meta")
        self._source = own._source

    def add(self, parameter: Parameter) -> None:
        self.parameters.add(_Unheld(parameter))

    def _parted(self, embedding: Part, head: Part) -> bool:
        return False

    def _shard(self, part: Part) -> None:
        return None

    def _converts(self, parts: Sequence[Part]) -> bool:
        return False


class _Unheld(Parameter):
    """The stage that holds it checks and fills it. Here its parts only count as used."""

    def __init__(self, theirs: Parameter) -> None:
        super().__init__(theirs.parts, 0)
        self._theirs = theirs

    def check(self, source: Source, names: Container[str]) -> None:
        pass

    def fill(self, source: Source, names: Container[str]) -> None:
        pass

    def filled(self, names: Container[str]) -> Iterable[str]:
        return self._theirs.filled(names)
