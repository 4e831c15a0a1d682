"""A rank's parameters: memory that is allocated once, and filled in place by checkpoint names."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby

import torch
from torch import Tensor
from tqdm import tqdm

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.weights.checkpoint import FLOATS, Part, text_name
from trunkline.workers.weights.quantization.packing import Shard, same_order
from trunkline.workers.weights.quantization.weight import to_fp8
from trunkline.workers.weights.source import Source

_CONVERTED_VALUES = 1 << 25  # about so many wait in 16 bits at once, beside all the parameters


class Parameter:
    """Holds these parts, one below the other. Its methods touch only those that are named."""

    def __init__(self, parts: Sequence[Part], nbytes: int) -> None:
        self.parts = parts
        self.nbytes = nbytes

    def check(self, source: Source, names: Container[str]) -> None:
        """Raises StartupError if `fill` could not take them from this source."""
        for part, _ in self._places(names):
            source.check(part)

    def fill(self, source: Source, names: Container[str]) -> None:
        raise NotImplementedError

    def filled(self, names: Container[str]) -> Iterable[str]:
        """The parts that `fill` would write."""
        return (part.name for part, _ in self._places(names))

    def held(self) -> Sequence["Tensor | Matrix"]:
        """Its memory on a CPU, unless that is small."""
        return ()

    def _places(self, names: Container[str] | None = None) -> Iterator[tuple[Part, int]]:
        """Each part, and its first row in the parameter."""
        starts = accumulate((len(part.rows) for part in self.parts), initial=0)
        for part, start in zip(self.parts, starts, strict=False):
            if names is None or part.name in names:
                yield part, start


class Parameters:
    def __init__(self, ignores: Callable[[str], bool]) -> None:
        """`ignores` says whether a checkpoint may hold a tensor that feeds no parameter."""
        self.nbytes = 0
        self.optional: set[str] = set()  # parts that only draft, and may keep what they hold
        self._ignores = ignores
        self._fed_by: dict[str, list[Parameter]] = defaultdict(list)

    def add(self, parameter: Parameter) -> None:
        self.nbytes += parameter.nbytes
        for name in dict.fromkeys(part.name for part in parameter.parts):
            self._fed_by[name].append(parameter)

    def used(self, source: Source, tensors: Iterable[str]) -> list[str]:
        """The parts' names for these stored tensors. Raises StartupError for one of no use."""
        names = []
        for tensor in sorted(map(text_name, tensors)):
            if name := source.part_name(tensor, self._fed_by):
                names.append(name)
            elif not (self._ignores(tensor) or source.is_idle(tensor)):
                raise StartupError(
                    "The checkpoint holds tensors that the model of its config.json has no use "
                    f"for, such as {tensor}. Are they from the same model?"
                )
        return names

    def names(self) -> set[str]:
        return {*self._fed_by}

    def held(self) -> list["Tensor | Matrix"]:
        parameters = dict.fromkeys(chain.from_iterable(self._fed_by.values()))
        return [memory for parameter in parameters for memory in parameter.held()]

    def check(self, source: Source, tensors: Collection[str] | None = None) -> set[str]:
        """Raises StartupError as `fill` would. Returns the parts that it would write."""
        names, parameters = self._checked(source, tensors)
        return {name for parameter in parameters for name in parameter.filled(names)}

    @torch.inference_mode()
    def fill(
        self, source: Source, tensors: Collection[str] | None = None, *, show_progress: bool = False
    ) -> None:
        """From all the source's tensors, or only these. A quantized one brings its scales along.

        Names, shapes and layouts are checked before anything is written.
        """
        names, parameters = self._checked(source, tensors)
        with tqdm(
            desc="Loading weights",
            total=sum(parameter.nbytes for parameter in parameters),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if show_progress else True,  # None: only on a terminal
        ) as progress:
            for parameter in parameters:
                parameter.fill(source, names)
                progress.update(parameter.nbytes)

    def _checked(
        self, source: Source, tensors: Collection[str] | None
    ) -> tuple[Collection[str], Collection[Parameter]]:
        named = self.used(source, source.stored.tensors if tensors is None else tensors)
        if tensors is None:
            absent = self.optional.difference(named)
            named = [name for name in self._fed_by if name not in absent]
        names = dict.fromkeys(named)
        parameters = dict.fromkeys(each for name in names for each in self._fed_by[name])
        for parameter in parameters:
            parameter.check(source, names)
        return names, parameters


@dataclass(slots=True)
class Matrix:
    """A plain product's weight, as `Kernels.pack` leaves it. A GPU's stays the tensor it was."""

    weight: Tensor


class Plain(Parameter):
    def __init__(self, parts: Sequence[Part], tensor: Tensor, *, via_fp8: bool = False) -> None:
        """`via_fp8` keeps only what FP8 would, for a device that cannot multiply in it."""
        super().__init__(parts, tensor.nbytes)
        self._tensor = tensor
        self._via_fp8 = via_fp8

    def fill(self, source: Source, names: Container[str]) -> None:
        places = dict(self._places(names))
        targets = [self._tensor[start : start + len(part.rows)] for part, start in places.items()]
        source.read([*places], targets)
        for target in targets if self._via_fp8 else ():
            to_fp8(target).dequantize(range(len(target)), range(target.shape[1]), target)

    def held(self) -> Sequence[Tensor]:
        return (self._tensor,)


class Prepacked(Parameter):
    def __init__(
        self, parts: Sequence[Part], matrix: Matrix, kernels: Kernels, *, via_fp8: bool
    ) -> None:
        super().__init__(parts, matrix.weight.nbytes)
        self._matrix = matrix
        self._kernels = kernels
        self._via_fp8 = via_fp8

    def fill(self, source: Source, names: Container[str]) -> None:
        tensor = self._kernels.unpack(self._matrix.weight)
        Plain(self.parts, tensor, via_fp8=self._via_fp8).fill(source, names)
        self._matrix.weight = self._kernels.pack(tensor)

    def held(self) -> Sequence[Matrix]:
        return (self._matrix,)


class Derived(Parameter):
    """A function of one small part, computed in float32."""

    def __init__(self, part: Part, tensor: Tensor, derive: Callable[[Tensor], Tensor]) -> None:
        super().__init__([part], tensor.nbytes)
        self._tensor = tensor
        self._derive = derive

    def fill(self, source: Source, names: Container[str]) -> None:
        stored = torch.empty_like(self._tensor, dtype=torch.float32)
        source.read(self.parts, [stored])
        self._tensor.copy_(self._derive(stored))


class Tied(Parameter):
    """An embedding that is the head too. It may be stored under either name, or under both."""

    def __init__(
        self, parts: Sequence[Part], table: Tensor, head: Matrix, kernels: Kernels
    ) -> None:
        super().__init__(parts, table.nbytes)
        self._table = table
        self._head = head
        self._kernels = kernels

    def check(self, source: Source, names: Container[str]) -> None:
        stored = self._stored(source, names)
        for part in stored:
            source.check(part)
        if len(stored) > 1 and not source.equal(stored[0], stored[1], self._table):
            raise _other_layout(stored[1], f"it differs from {stored[0].name}, to which it is tied")

    def fill(self, source: Source, names: Container[str]) -> None:
        source.read(self._stored(source, names)[:1], [self._table])
        self._head.weight = self._kernels.pack(self._table)

    def filled(self, names: Container[str]) -> Iterable[str]:
        return (part.name for part in self.parts)

    def held(self) -> Sequence[Tensor | Matrix]:
        return self._table, self._head

    def _stored(self, source: Source, names: Container[str]) -> list[Part]:
        named = [part for part in self.parts if part.name in names]
        return [part for part in named if part.name in source] or named[:1]


class CacheScales(Parameter):
    """Of K and of V, for each own head. Those that make no sense are NaN: only FP8 caches mind."""

    def __init__(self, parts: Sequence[Part], scales: Tensor) -> None:
        super().__init__(parts, scales.nbytes)
        self._scales = scales

    def check(self, source: Source, names: Container[str]) -> None:
        for part, _ in self._places(names):
            stored = source.stored.tensors.get(part.name)
            if stored is None or stored.dtype in FLOATS:
                source.stored.check(part.name, FLOATS, stored.shape if stored else part.shape)

    def fill(self, source: Source, names: Container[str]) -> None:
        for part, start in self._places(names):
            stored, own = source.stored.tensors[part.name], self._scales[start // len(part.rows)]
            if stored.dtype in FLOATS and math.prod(stored.shape) in (1, *part.shape):
                scales = source.stored.read_stored(part.name).flatten().expand(part.shape)
                own.copy_(scales[part.rows.start : part.rows.stop])
            else:
                own.fill_(math.nan)


class Quantized(Parameter):
    """Stays quantized as it was stored. Each part keeps its own scales."""

    def __init__(self, parts: Sequence[Part], weight: QuantWeight) -> None:
        super().__init__(parts, weight.nbytes)
        self._weight = weight

    def check(self, source: Source, names: Container[str]) -> None:
        shards = {}
        for part, _ in self._places(names):
            source.check(part)
            if (shard := source.shard(part)) is None:
                raise _other_layout(part, "it is not quantized")
            if reason := shard.misfit(self._weight):
                raise _other_layout(part, reason)
            shards[part] = shard
        if self._weight.order is not None:
            self._check_orders(shards, self._weight.order.view(-1, self._weight.inputs))

    def fill(self, source: Source, names: Container[str]) -> None:
        for part, start in self._places(names):
            shard = source.shard(part)
            assert shard is not None
            shard.write(self._weight, start)

    def _check_orders(self, shards: dict[Part, Shard], held: Tensor) -> None:
        """The parts of one product, or of one expert, take their inputs in one order."""
        height = len(self._weight) // len(held)
        for member, places in groupby(self._places(), lambda place: place[1] // height):
            parts = [part for part, _ in places]
            new = {part: shards[part].padded_order(held) for part in parts if part in shards}
            orders = [*new.values(), *([held[member].cpu()] if 0 < len(new) < len(parts) else [])]
            if not all(same_order(order, orders[0]) for order in orders):
                fused = " and ".join(part.name for part in parts)
                raise _other_layout(next(iter(new)), f"{fused} no longer share one act-order")


class Converted(Parameter):
    """Stored as plain numbers, and held in FP8."""

    def __init__(self, parts: Sequence[Part], weight: QuantWeight, dtype: torch.dtype) -> None:
        super().__init__(parts, weight.nbytes)
        self._weight = weight
        self._dtype = dtype

    def fill(self, source: Source, names: Container[str]) -> None:
        columns = len(self.parts[0].inputs)
        step = max(_CONVERTED_VALUES // columns, 1)

        def batch(place: tuple[Part, int]) -> tuple[bool, int]:
            """Neighbours are read together: one expert at a time would leave the threads idle."""
            return place[0].name in names, place[1] // step

        for (named, _), neighbours in groupby(self._places(), batch):
            if named:
                self._convert(source, dict(neighbours), columns)

    def _convert(self, source: Source, places: dict[Part, int], columns: int) -> None:
        heights = [len(part.rows) for part in places]
        plain = self._weight.scales.new_empty(sum(heights), columns, dtype=self._dtype)
        source.read([*places], plain.split_with_sizes(heights))
        shard = Shard(to_fp8(plain), range(len(plain)), range(columns))
        shard.write(self._weight, min(places.values()))


def _other_layout(part: Part, reason: str) -> StartupError:
    return StartupError(
        f"{part.name} does not fit the layout of the loaded weights: {reason}. Start a new worker "
        "on this checkpoint."
    )
