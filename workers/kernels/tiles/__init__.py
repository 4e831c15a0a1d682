"""The tile sizes of the experts' products. `python -m bench.tune` measures a GPU's file here."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import msgspec


class Tile(NamedTuple):
    rows: int  # pairs
    outputs: int
    inputs: int
    warps: int
    stages: int


class Choice(msgspec.Struct, frozen=True, array_like=True):
    hidden: int
    size: int
    load: float  # pairs for each expert, on average
    up: Tile
    down: Tile


class Tuning(msgspec.Struct):
    version: Literal[1]
    choices: list[Choice]


# Within the shared memory of every GPU since Ampere.
_FEW, _MANY = Tile(16, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3)
UNTUNED = Tuning(1, [Choice(2048, 1024, 4, _FEW, _FEW), Choice(2048, 1024, 64, _MANY, _MANY)])


# How quantized weights are multiplied: widened to 16 bits, or by activations quantized to 8.
Kind: TypeAlias = Literal["widened", "4 bits", "8 bits", "8 bits in blocks"]
# For loads of up to 20, up to 96, and more. Chosen on an H100, among those that need under 100 KB.
_QUANTIZED: Mapping[Kind, tuple[Tile, Tile, Tile]] = {
    "widened": (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 4, 3)),
    "4 bits": (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 4, 3)),
    "8 bits": (Tile(16, 64, 128, 4, 4), Tile(64, 128, 128, 4, 3), Tile(128, 128, 128, 4, 3)),
    "8 bits in blocks": (
        Tile(16, 64, 128, 4, 5),
        Tile(64, 128, 128, 4, 3),
        Tile(64, 128, 128, 4, 3),
    ),
}


def quant_tile(kind: Kind, load: float) -> Tile:
    return _QUANTIZED[kind][(load > 20) + (load > 96)]


def tuning_file(device_name: str) -> Path:
    return Path(__file__).with_name(re.sub(r"\W+", "-", device_name).lower() + ".json")


def read_tuning(device_name: str) -> Tuning | None:
    file = tuning_file(device_name)
    return msgspec.json.decode(file.read_bytes(), type=Tuning) if file.exists() else None


def nearest(tuning: Tuning, hidden: int, size: int, load: float) -> Choice:
    """Of the closest shape that was measured, the choice for the closest load."""

    def distance(choice: Choice) -> tuple[float, float]:
        shape = abs(math.log(choice.hidden / hidden)) + abs(math.log(choice.size / size))
        return shape, abs(math.log(choice.load / load))

    return min(tuning.choices, key=distance)
