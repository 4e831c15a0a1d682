"""Where each tensor of a checkpoint lies in its safetensors files.

The `safetensors` library hides byte offsets, which fingerprints and parallel reads both need.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from trunkline.shared.child import StartupError

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
GPTQ_FILE = "gptq_model-*.safetensors"  # AutoGPTQ names its one file after the scheme

Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str  # as the format spells it: BF16, F32
    shape: tuple[int, ...]
    offset: int  # from the file's start
    size: int  # bytes


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there yet."""
    index = folder / SHARD_INDEX
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    if not index.is_file():
        named = [file.name for file in folder.glob(GPTQ_FILE)]
        return named if len(named) == 1 else [SINGLE_FILE]
    try:
        shards = msgspec.json.decode(index.read_bytes(), type=_ShardIndex)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"{index} cannot be read ({error}); fetch it again.") from error
    return sorted(set(shards.weight_map.values()))


def index_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        file = folder / name
        if not file.is_file():
            if name == SINGLE_FILE and (found := sorted(folder.glob("*.safetensors"))):
                raise StartupError(
                    f"{folder} has neither {name} nor {SHARD_INDEX}, but has {found[0].name}. "
                    f"If one file holds the whole model, name it {name}."
                )
            raise StartupError(
                f"{folder} has no {name}. Weights must be safetensors files; pickled ones "
                "(.bin, .pth) and GGUF are not read."
            )
        try:
            tensors |= _read_header(file)
        except OSError as error:
            raise StartupError(f"{file} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise StartupError(
                f"{file} is not a whole safetensors file ({error}); fetch it again."
            ) from error
    return tensors


def _read_header(file: Path) -> dict[str, StoredTensor]:
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        data_start = 8 + int.from_bytes(stream.read(8), "little")
        if data_start > file_size:
            raise ValueError("it has no header, as when Git LFS has left only a pointer")
        return parse_header(stream.read(data_start - 8), file, file_size)


def parse_header(text: bytes, file: Path, file_size: int) -> dict[str, StoredTensor]:
    """`text` is the JSON that follows the file's first eight bytes. Raises ValueError."""
    data_start = 8 + len(text)
    header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)

    tensors = {}
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_HeaderEntry)
        start, end = entry.data_offsets
        if data_start + end > file_size:
            raise ValueError(f"it ends before {name} does")
        tensors[name] = StoredTensor(
            file, entry.dtype, entry.shape, data_start + start, end - start
        )
    return tensors
