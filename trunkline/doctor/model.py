"""A model as a worker would build it, on torch's meta device. No weights are fetched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

from trunkline.doctor.finding import first_line
from trunkline.shared.checkpoint import locate
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.tensor_index import StoredTensor, index_tensors, weight_files
from trunkline.supervision.overrides import read_config
from trunkline.workers.device.traits import HOST, Traits
from trunkline.workers.kernels.interface import QuantKernels
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.layers.factory import Adapt
from trunkline.workers.models.loader import Loaded, ModelConfig, allocate_model
from trunkline.workers.parallel.group import Group, Spread, Whole
from trunkline.workers.parallel.stages import SOLE_STAGE, Stage
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Listing
from trunkline.workers.weights.dummy import RandomTensors
from trunkline.workers.weights.quantization.declared import Names
from trunkline.workers.weights.source import Source

META = torch.device("meta")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")  # also those that are refused

Parse: TypeAlias = Callable[[Mapping[str, object], Path, Names, ModelSettings], ModelConfig]


class UnlistedError(StartupError):
    """The Hub did not give the weights' headers."""


class LastRank(Group):
    """Where shares are uneven it has a larger one, so it answers for all the ranks."""

    def __init__(self, ranks: int) -> None:
        super().__init__(ranks - 1, ranks, HOST, ())

    def minima(self, values: NDArray[Whole]) -> NDArray[Whole]:
        return values


def last_rank(settings: ModelSettings) -> LastRank:
    """Of a stage, or of an attention group."""
    group = LastRank(settings.tp_size // settings.dp_attention_size)
    if settings.dp_attention_size > 1:
        group.spread = Spread(LastRank(settings.tp_size), settings.ep_groups)
    return group


@dataclass(frozen=True)
class ListedModel:
    """A checkpoint's configs, and the names, types and shapes of its tensors."""

    config: ModelConfig
    stored: Listing
    bare: bool  # a folder of configs alone, which are taken at their word

    @classmethod
    def read(
        cls,
        settings: ModelSettings,
        download_dir: str | None,
        overrides: dict[str, Any] | None,
        *,
        headers: bool = True,
        parse: Parse = ModelConfig.parse,
    ) -> "ListedModel":
        """Without `headers`, tensors are listed only to settle a doubt. Raises StartupError."""
        name = settings.model_path
        folder = locate(name, settings.revision, weights=False, cache=download_dir)
        bare = is_bare(settings, folder)
        tensors = cache(partial(list_tensors, name, folder))
        try:
            written = read_config(folder, overrides)
            config = parse(written, folder, None if bare else tensors, settings)
        except ValueError as error:
            raise StartupError(f"{name} cannot be served: {error}") from None
        listed = headers and not (bare or settings.dummy)
        return cls(config, Listing(tensors()) if listed else RandomTensors(META), bare)

    def allocate(
        self,
        settings: ModelSettings,
        group: Group,
        capability: tuple[int, int] | None,
        adapt: Adapt | None = None,
        *,
        predicts: bool = False,
        sees: bool = False,
        stage: Stage = SOLE_STAGE,
    ) -> Loaded:
        """For a GPU of this compute capability, or the CPU. Raises StartupError as loading does."""
        dtype = self.config.dtype(settings, half_precision=capability is not None)
        source, weights = self.allocator(settings, capability, dtype)
        family, tower = self.config.family, self.config.tower
        loaded = allocate_model(
            family, settings, weights, group, adapt, predicts=predicts, stage=stage
        )
        if sees and tower and not tower.obstacle(source):
            loaded = loaded._replace(tower=tower.allocate(weights))
        loaded.parameters.used(source, source.stored.tensors)
        return loaded

    def allocator(
        self, settings: ModelSettings, capability: tuple[int, int] | None, dtype: torch.dtype
    ) -> tuple[Source, Allocator]:
        config, kernels = self.config, PlainKernels()
        if capability:
            kernels.quant = quant_kernels(kernels, capability)
        elif isinstance(self.stored, RandomTensors):  # the CPU would dequantize each matrix anyway
            config = replace(config, stored_as=None)
        source = config.source(self.stored, settings)
        return source, Allocator(source, kernels, dtype, META, config.family.ignores)


def is_bare(settings: ModelSettings, folder: Path) -> bool:
    local = Path(settings.model_path).expanduser().is_dir() and not settings.dummy
    return local and not any(file.suffix in _WEIGHTS for file in folder.iterdir())


def quant_kernels(plain: PlainKernels, capability: tuple[int, int]) -> QuantKernels:
    try:
        from trunkline.workers.kernels.quantized.linear import CudaQuantKernels
    except ImportError as error:
        raise StartupError(f"it cannot be sized without Triton: {first_line(error)}") from None
    return CudaQuantKernels(plain, Traits(capability=capability))


def list_tensors(model: str, folder: Path) -> dict[str, StoredTensor]:
    present = all((folder / name).is_file() for name in weight_files(folder))
    if present or Path(model).expanduser().is_dir():
        return index_tensors(folder)
    from huggingface_hub import get_safetensors_metadata

    try:  # reads only the files' headers
        files = get_safetensors_metadata(model, revision=folder.name).files_metadata
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise UnlistedError(f"{model}'s weights cannot be listed: {first_line(error)}") from None
    tensors = {}
    for file, header in files.items():
        for name, one in header.tensors.items():
            start, end = one.data_offsets
            tensors[name] = StoredTensor(Path(file), one.dtype, (*one.shape,), start, end - start)
    return tensors
