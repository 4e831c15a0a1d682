"""`--load-format dummy`: seeded random weights, for a model of which only the configs are at hand.

A number depends on its tensor's name and its place there, and on nothing else. So every rank and
every device holds a share of the same model, and a rank computes only its own.
"""

import hashlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.weights.checkpoint import Listing, Part, text_name
from trunkline.workers.weights.quantization.format import Format, StoredLayer
from trunkline.workers.weights.quantization.weight import StoredWeight, from_nibbles
from trunkline.workers.weights.source import Source

_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix are alike
_VALUES_AT_ONCE = 1 << 22
_FACTORS = (".weight", "scale", "scalar")  # vectors that multiply, as those of norms do
# The root mean square of the values that each element gets below.
_SPREAD = {"e4m3": 0.55, "e2m1": 2.9, "nvfp4": 2.9, "int8": 74, "uint8": 74, "uint4": 4.2}
_PLAIN_LAYERS = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")


class RandomTensors(Listing):
    """Has any tensor that is asked for. Each row is a stretch of one table of random bytes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__({})
        self.device = device

    def check(self, name: str, dtypes: Collection[str], shape: tuple[int, ...]) -> None:
        pass

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        """Matrices keep activations near unit size. All is exact in 16 bits, as in real weights."""
        for part, target in zip(parts, targets, strict=True):
            rows = range(part.rows.start, min(part.rows.stop, part.shape[-2:][0]))
            matrix = len(part.shape) > 1
            scale = _scale("int8", part.shape[-1]) if matrix else 2**-12
            mean = float(not matrix and part.name.endswith(_FACTORS))
            columns = part.inputs if matrix else range(1)
            target = target if matrix else target[:, None]
            step = max(_VALUES_AT_ONCE // len(columns), 1)
            for at in range(0, len(rows), step):
                codes = self.bytes_of(part, rows[at : at + step], columns)
                numbers = codes.float().sub_(127.5).mul_(scale)
                target[at : at + len(codes)] = numbers.add_(mean).bfloat16()
            target[len(rows) :] = 0

    def bytes_of(self, part: Part, rows: range, columns: range) -> Tensor:
        """uint8 [rows, columns], from anywhere in the part's matrix."""
        seed = int.from_bytes(hashlib.sha256(f"{part.name} {part.expert}".encode()).digest(), "big")
        stride, first = seed % (_PERIOD - 1) + 1, (seed >> 64) % _PERIOD
        down = (torch.arange(rows.start, rows.stop, device=self.device) * stride + first) % _PERIOD
        across = torch.arange(columns.start, columns.stop, device=self.device) % _PERIOD
        places = down.int()[:, None] + across.int()
        return self._table.index_select(0, places.flatten()).view(places.shape)

    @cached_property
    def _table(self) -> Tensor:
        noise = bytearray(2 * hashlib.shake_128(b"trunkline").digest(_PERIOD))
        return torch.frombuffer(noise, dtype=torch.uint8).to(self.device)


class DummySource(Source):
    """Projections and experts are quantized as the config says, unless it lists them as plain."""

    def __init__(
        self,
        stored: RandomTensors,
        stored_as: Format | None,
        declared: Mapping[str, Any],
        *,
        converts: bool,
    ) -> None:
        super().__init__(stored, stored_as, converts=converts)
        self._random = stored
        self._plain = _plain_layers(declared)

    def _describe(self, stored_as: Format, part: Part) -> StoredWeight | None:
        layer = StoredLayer(self.stored, part)
        if not (part.quantizable and stored_as.covers(layer)):
            return None
        if any(map(layer.matches, self._plain)):
            return None
        weight = stored_as.describe(layer)
        element, grid, device = weight.element, layer.grid(weight.block), self._random.device
        scale = _scale(element, layer.inputs)

        def scales() -> Tensor:
            if element == "nvfp4":  # its `factor` has the scale
                return torch.ones(grid, device=device).to(torch.float8_e4m3fn)
            if element != "e2m1":
                return torch.full(grid, scale, device=device)
            exponents = torch.full(
                grid, 127 + int(math.log2(scale)), dtype=torch.uint8, device=device
            )
            return exponents.view(torch.float8_e8m0fnu)

        def zero_points() -> Tensor:
            return torch.full(grid, weight.middle, dtype=torch.uint8, device=device)

        return replace(
            weight,
            values=lambda: self._values(part, element),
            scales=scales,
            zero_points=zero_points if weight.zero_points else None,
            factor=(lambda: torch.tensor(scale, device=device)) if weight.factor else None,
        )

    def _values(self, part: Part, element: str) -> Tensor:
        outputs, inputs = part.shape[-2:]
        narrow = element in ("uint4", "e2m1", "nvfp4")
        codes = self._random.bytes_of(part, range(outputs), range(inputs + (narrow and inputs % 2)))
        if element == "e4m3":
            return (codes & 0xBF).view(torch.float8_e4m3fn)  # below 2, and so no NaN
        if element == "uint4":  # without -8, which would shift every product one way
            return from_nibbles((codes & 15) | ((codes & 15) == 0).to(torch.uint8) << 3)
        if narrow:
            return from_nibbles(codes & 15)
        return codes.view(torch.int8) if element == "int8" else codes


def _scale(element: str, inputs: int) -> float:
    """A power of two that gives a product the size of its input."""
    return 2.0 ** -round(math.log2(_SPREAD[element] * math.sqrt(inputs)))


def _plain_layers(declared: Mapping[str, Any]) -> list[str]:
    """Tools list them as whole steps of a name, with wildcards, or as patterns after "re:"."""
    lists = [each for key in _PLAIN_LAYERS if isinstance(each := declared.get(key), list)]
    listed = [str(name) for each in lists for name in each]
    whole = [text_name(name) for name in listed if not name.startswith("re:")]
    names = [re.escape(name).replace(r"\*", ".*") for name in whole]
    patterns = [f"^(?:{name[3:]})" for name in listed if name.startswith("re:")]
    if names:
        patterns.append(rf"(?:.*\.)?(?:{'|'.join(names)})(?:\.|$)")
    try:
        return [re.compile(pattern).pattern for pattern in patterns]
    except re.error as error:
        raise StartupError(
            f"config.json is wrong: a layer that is not to be quantized is named by "
            f"{error.pattern!r}, which is not a regular expression."
        ) from error
