"""The memory that a model needs, from its config and its tensors' shapes. Fetches no weights."""

import math
import re
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shared.checkpoint import locate
from shared.child import StartupError
from shared.settings import Settings
from shared.tensor_index import index_tensors, weight_files
from trunkline.doctor.finding import first_line
from trunkline.supervision.model_folder import read_config
from workers.models.family import Family
from workers.models.latent import LatentFamily
from workers.models.loader import FAMILIES, known_architecture
from workers.models.longcat_flash import LongcatFlash
from workers.quantization.declared import declared_quantization
from workers.quantization.format import FLOATS
from workers.quantization.formats import choose_format

_VOCABULARY = re.compile("embed_tokens|lm_head")
_PACKED = re.compile(r"(qweight|weight_packed|_blocks|\.weight)$")  # not scales or zero points


class Tensor(NamedTuple):
    name: str
    dtype: str
    values: int
    size: int  # bytes


@dataclass(frozen=True)
class Footprint:
    architecture: str
    family: Family
    tensors: list[Tensor]
    bits: int | None  # of a quantized checkpoint's weights

    def weight_bytes(self, width: int, *, packed: bool, to_8_bits: bool) -> int:
        """`width` is the bytes of `--dtype`. Only a GPU keeps quantized weights `packed`."""
        total = 0
        for name, dtype, values, size in self.tensors:
            if dtype in FLOATS:
                small = packed and to_8_bits and not self.bits and not _VOCABULARY.search(name)
                total += values * (1 if small else width)
            elif packed or not self.bits:
                total += size
            elif _PACKED.search(name):
                total += size * 8 // self.bits * width
        return total

    def cached_values(self, ranks: int) -> int:
        """For each token, on each rank."""
        family = self.family
        layers = family.num_hidden_layers * (2 if isinstance(family, LongcatFlash) else 1)
        if isinstance(family, LatentFamily):
            return layers * (family.kv_lora_rank + family.qk_rope_head_dim)
        return layers * 2 * math.ceil(family.heads.kv / ranks) * family.heads.size


def read_footprint(settings: Settings) -> Footprint:
    """Raises `StartupError` for a model that cannot be served."""
    model, changes = settings.model, settings.checkpoint
    folder = locate(model.model_path, model.revision, weights=False, cache=changes.download_dir)
    config = read_config(folder, changes.json_model_override_args)
    stored = cache(partial(_tensors, model.model_path, folder))
    try:
        name = known_architecture(msgspec.convert(config.get("architectures") or [], list[str]))
        family = msgspec.convert(config, FAMILIES[name], strict=False)
        _ = family.rope  # which checks the scaling
        quantization = declared_quantization(
            config, folder, lambda: (one.name for one in stored()), model.quantization
        )
        choose_format(quantization, model.quantization)
    except ValueError as error:
        raise StartupError(f"{model.model_path} cannot be served: {error}") from None
    tensors = [one for one in stored() if not family.ignores(one.name)]
    return Footprint(name, family, tensors, _bits(quantization) if quantization else None)


def _tensors(model: str, folder: Path) -> list[Tensor]:
    present = all((folder / name).is_file() for name in weight_files(folder))
    if present or Path(model).expanduser().is_dir():
        stored = index_tensors(folder).items()
        return [Tensor(name, one.dtype, math.prod(one.shape), one.size) for name, one in stored]
    from huggingface_hub import get_safetensors_metadata

    try:  # reads only the files' headers
        files = get_safetensors_metadata(model, revision=folder.name).files_metadata.values()
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise StartupError(f"{model}'s weights cannot be listed: {first_line(error)}") from None
    return [
        Tensor(name, one.dtype, one.parameter_count, one.data_offsets[1] - one.data_offsets[0])
        for file in files
        for name, one in file.tensors.items()
    ]


def _bits(quantization: dict[str, Any]) -> int:
    groups = (quantization.get("config_groups") or {}).values()
    stated = [quantization.get("bits"), quantization.get("w_bit")]
    stated += [(group.get("weights") or {}).get("num_bits") for group in groups]
    usual = 4 if quantization["quant_method"] in ("awq", "mxfp4", "w4afp8") else 8
    return int(min(filter(None, stated), default=usual))
