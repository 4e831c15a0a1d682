"""Reads an adapter's matrices from its folder, if that still holds what its digest names."""

import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.protocol.adapters import Adapter
from trunkline.shared.adapters import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    AdapterError,
    digest_of,
    parse_config,
    reading,
)
from trunkline.shared.tensor_index import parse_header
from trunkline.workers.weights.checkpoint import text_name

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


class StaleError(AdapterError):
    """The folder no longer holds the adapter, or not on this machine."""


class Factors(NamedTuple):
    """The layer's weight gains `scale * b @ a`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


def read_factors(adapter: Adapter) -> dict[str, Factors]:
    """By the layer's name in the model."""
    text, data = _read_files(adapter)
    config = parse_config(text)
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _tensors(data).items():
        if not (match := _MATRIX.fullmatch(name)):
            raise AdapterError(f"it holds {name:.200}, and only lora_A and lora_B are supported")
        layers.setdefault(match[1], {})[match[2]] = tensor
    if not layers:
        raise AdapterError("it holds no tensors")

    factors = {}
    for layer, pair in layers.items():
        a, b, rank = pair.get("A"), pair.get("B"), config.rank(layer)
        if a is None or b is None or a.shape[:-1] != (rank,) or b.shape[1:] != (rank,):
            raise AdapterError(f"{layer:.200} lacks a lora_A and a lora_B of the rank {rank}")
        factors[text_name(layer)] = Factors(a, b, config.scale(layer))
    return factors


def _read_files(adapter: Adapter) -> tuple[bytes, Tensor]:
    """The bytes that are hashed are the bytes that are used, whatever a writer does meanwhile."""
    try:
        with reading(adapter.folder, CONFIG_FILE) as file:
            text = file.read_bytes()
        with reading(adapter.folder, WEIGHTS_FILE) as file:
            data = np.fromfile(file, np.uint8)
    except AdapterError as error:
        raise StaleError(f"on a worker, {error}") from error
    if digest_of(adapter.name, text, hashlib.sha256(data.data).digest()) != adapter.digest:
        raise StaleError("its files have changed since it was loaded; load it again")
    return text, torch.from_numpy(data)


def _tensors(data: Tensor) -> dict[str, Tensor]:
    """Views of the file. The `safetensors` library would copy it, and hold the GIL meanwhile."""
    try:
        end = 8 + int.from_bytes(data[:8].numpy().tobytes(), "little")
        if end > len(data):
            raise ValueError("it has no header, as when Git LFS has left only a pointer")
        header = parse_header(data[8:end].numpy().tobytes(), Path(WEIGHTS_FILE), len(data))
    except ValueError as error:
        raise AdapterError(f"its {WEIGHTS_FILE} is not a whole one ({error})") from error
    tensors = {}
    for name, stored in header.items():
        dtype = _DTYPES.get(stored.dtype)
        if dtype is None or stored.size != math.prod(stored.shape) * dtype.itemsize:
            raise AdapterError(f"{name:.200} is not a tensor of {', '.join(_DTYPES)}")
        raw = data[stored.offset : stored.offset + stored.size]
        aligned = raw.clone() if stored.offset % dtype.itemsize else raw
        tensors[name] = aligned.view(dtype).view(stored.shape)
    return tensors
