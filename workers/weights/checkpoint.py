"""A checkpoint's list of tensors, and reading parts of them into place on a device.

Threads read blocks into pinned buffers and upload them. Mapping the file instead would take a
page fault for every few kilobytes, on one core.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.shared.tensor_index import StoredTensor, index_tensors
from trunkline.workers.device.traits import traits_of

FLOATS = ("BF16", "F16", "F32")
# What a vision-language checkpoint holds beside its text model.
TOWERS = re.compile(
    r"(visual|vision_model|(vision|audio)_tower|embed_(vision|audio)|connector"
    r"|(mm|multi_modal)_projector)\."
)

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_BLOCK_BYTES = 8 << 20
_STORED_BLOCK_BYTES = 2 << 20  # smaller: such tensors are read one at a time
_THREADS = 8


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows and columns of a checkpoint's tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole, according to the config
    rows: range  # those past the tensor's end are zeros
    columns: range | None = None  # None: all
    expert: int | None = None  # which matrix, if the tensor is a stack of them
    row_order: Tensor | None = None  # on the host: the part's i-th row is `rows[row_order[i]]`
    transposed: bool = False  # unless it is packed, the last two of `shape` are stored swapped
    quantizable: bool = False  # a projection or an expert, and no head or router

    @property
    def inputs(self) -> range:
        """A matrix's `columns`, spelled out."""
        return range(self.shape[-1]) if self.columns is None else self.columns

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (len(self.inputs),) if len(self.shape) > 1 else ()

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


class Listing:
    """The names, types and shapes of a checkpoint's tensors. That is enough to allocate a model."""

    readable = False

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = {text_name(name): _squeezed(name, each) for name, each in tensors.items()}

    def check(self, name: str, dtypes: Collection[str], shape: tuple[int, ...]) -> None:
        stored = self.tensors.get(name)
        if stored is None:
            raise StartupError(
                f"The checkpoint has no tensor {name}, which its config.json calls for."
            )
        if stored.dtype not in dtypes:
            raise StartupError(
                f"{name} is stored as {stored.dtype}, not as {' or '.join(dtypes)}. Quantized "
                "weights need their scales, and a quantization_config that describes them."
            )
        if stored.shape != shape:
            raise StartupError(
                f"{name} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Are they from the same model?"
            )
        if stored.size != math.prod(shape) * DTYPES[stored.dtype].itemsize:
            raise StartupError(f"{stored.file} is damaged at {name}; fetch it again.")

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        """Each checked part of plain numbers into its target, with the rows in stored order."""
        raise NotImplementedError

    def read_stored(self, name: str, expert: int | None = None) -> Tensor:
        """A checked tensor in its stored type: all of it, or one matrix of a stack."""
        raise NotImplementedError


class Checkpoint(Listing):
    readable = True

    def __init__(
        self, tensors: Mapping[str, StoredTensor], device: torch.device, threads: ThreadPoolExecutor
    ) -> None:
        super().__init__(tensors)
        self._device = device
        self._threads = threads
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        pinned = traits_of(device).asynchronous
        for buffer in torch.empty(_THREADS, _BLOCK_BYTES, dtype=torch.uint8, pin_memory=pinned):
            self._buffers.put(buffer)

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        copies = []
        for part, target in zip(parts, targets, strict=True):
            stored, rows, columns = self.tensors[part.name], part.rows, part.columns
            if part.transposed:
                rows, columns, target = part.inputs, part.rows, target.T
            height = stored.shape[-2:][0]
            rows = range(rows.start, min(rows.stop, height))
            if len(rows) < len(target):
                target[len(rows) :] = 0
            top, step = (part.expert or 0) * height, _BLOCK_BYTES // _row_bytes(stored)
            for at in range(0, len(rows), step):
                block = target[at : min(at + step, len(rows))]
                copy = self._threads.submit(self._copy, stored, top + rows[at], columns, block)
                copies.append(copy)
        for copy in copies:
            copy.result()

    def read_stored(self, name: str, expert: int | None = None) -> Tensor:
        stored = self.tensors[name]
        size = stored.size // (1 if expert is None else stored.shape[0])
        raw, start = torch.empty(size, dtype=torch.uint8, device=self._device), (expert or 0) * size
        first, *others = raw.split(_STORED_BLOCK_BYTES)
        copies = [
            self._threads.submit(self._copy_bytes, stored, start + at * len(first), block)
            for at, block in enumerate(others, 1)
        ]
        self._copy_bytes(stored, start, first)
        for copy in copies:
            copy.result()
        return raw.view(DTYPES[stored.dtype]).view(stored.shape[expert is not None :])

    @torch.inference_mode()
    def _copy(self, stored: StoredTensor, row: int, columns: range | None, target: Tensor) -> None:
        buffer = self._buffers.get()
        try:
            raw = buffer[: len(target) * _row_bytes(stored)]
            _read_into(raw, stored, row * _row_bytes(stored))
            block = raw.view(DTYPES[stored.dtype]).view(-1, *stored.shape[1:][-1:])
            block = block.to(self._device)
            target.copy_(block if columns is None else block[:, columns.start : columns.stop])
        finally:
            self._buffers.put(buffer)

    @torch.inference_mode()
    def _copy_bytes(self, stored: StoredTensor, start: int, target: Tensor) -> None:
        buffer = self._buffers.get()
        try:
            _read_into(buffer[: len(target)], stored, start)
            target.copy_(buffer[: len(target)])
        finally:
            self._buffers.put(buffer)


def text_name(name: str) -> str:
    """A tensor's or layer's name without what vision-language models and Nemotron-H put first."""
    # transformers saves Kimi K2.5's layers under the name of its tower's.
    name = name.replace("language_model.model.blocks.", "model.layers.", 1)
    name = name.replace("language_model.", "", 1)
    if TOWERS.match(tower := name.removeprefix("model.")):  # releases of transformers differ
        return tower.replace("vision_tower.vision_model.", "vision_tower.", 1)
    return re.sub(r"^(backbone|model\.text_model)\.", "model.", name)


def spelled_like(pattern: str, name: str) -> str:
    """Undoes `text_name` in the way that a config's pattern of layers expects, if in any."""
    if re.search(r"language_model\\?\.(model|lm_head)", pattern):
        return f"language_model.{name}"
    if "language_model" in pattern:
        return re.sub(r"^model\.", "model.language_model.", name)
    if "text_model" in pattern:
        return re.sub(r"^model\.", "model.text_model.", name)
    return re.sub(r"^model\.", "backbone.", name) if "backbone" in pattern else name


def _squeezed(name: str, stored: StoredTensor) -> StoredTensor:
    """Convolutions are read as matrices, and the limits of a clamp as vectors."""
    if name.endswith(("conv1d.weight", "conv.weight")) and stored.shape[1:-1] == (1,):
        return replace(stored, shape=stored.shape[::2])
    if "patch" in name and len(stored.shape) > 3 and stored.shape[1] == 3:  # over RGB
        return replace(stored, shape=(stored.shape[0], math.prod(stored.shape[1:])))
    if name.endswith(("_min", "_max")) and not stored.shape:
        return replace(stored, shape=(1,))
    return stored


def _read_into(raw: Tensor, stored: StoredTensor, start: int) -> None:
    with stored.file.open("rb") as stream:
        stream.seek(stored.offset + start)
        if stream.readinto(raw.numpy().data) != len(raw):
            raise StartupError(f"{stored.file} was cut short while it was being read.")


def _row_bytes(stored: StoredTensor) -> int:
    return math.prod(stored.shape[1:][-1:]) * DTYPES[stored.dtype].itemsize


@contextmanager
def open_checkpoint(folder: Path, device: torch.device) -> Iterator[Checkpoint]:
    with ThreadPoolExecutor(_THREADS) as threads:
        yield Checkpoint(index_tensors(folder), device, threads)
