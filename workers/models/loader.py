"""From a checkpoint's folder to this rank's share of the model."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import torch

from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.layers.factory import Adapt, Factory
from trunkline.workers.layers.routes import RouteLog
from trunkline.workers.models.family import Family
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.predictor import Predictor
from trunkline.workers.models.registry import FAMILIES
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.models.vision.loader import DeclaredTower
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.stages import SOLE_STAGE, Stage
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Listing, open_checkpoint
from trunkline.workers.weights.dummy import DummySource, RandomTensors
from trunkline.workers.weights.parameters import Parameters
from trunkline.workers.weights.quantization.declared import Names, declared_quantization
from trunkline.workers.weights.quantization.format import Format
from trunkline.workers.weights.quantization.formats import choose_format
from trunkline.workers.weights.source import Source

if TYPE_CHECKING:
    from trunkline.workers.models.generic.family import GenericFamily

__all__ = [
    "Loaded",
    "ModelConfig",
    "allocate_model",
    "load_model",
    "open_source",
]

log = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class _Header(msgspec.Struct):
    """The fields of config.json that mean the same in every family."""

    architectures: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None  # its name before transformers 5
    text_config: dict[str, object] | None = None  # a vision-language model's


@dataclass(frozen=True)
class ModelConfig:
    """What a folder's configs say, under the settings."""

    architecture: str
    family: "Family | GenericFamily"
    quantization: Mapping[str, Any]  # as declared; empty for a plain checkpoint
    stored_as: Format | None
    float16: bool
    tower: DeclaredTower | None = None

    @classmethod
    def parse(
        cls, config: Mapping[str, object], folder: Path, names: Names, settings: ModelSettings
    ) -> "ModelConfig":
        """`config` is the folder's config.json. Raises ValueError."""
        if settings.model_impl != "transformers":
            return cls._parse(config, folder, names, settings)
        try:
            parsed = cls._parse(config, folder, names, settings)
            assert not isinstance(parsed.family, Family)
            parsed.family.examine(settings, torch.float32, 0, settings.tp_size)
        except ValueError as error:
            if not FAMILIES.keys() & (msgspec.convert(config, _Header).architectures or ()):
                raise
            log.warning("--model-impl transformers is ignored for this model: %s.", error)
            return cls._parse(config, folder, names, replace(settings, model_impl="native"))
        return parsed

    @classmethod
    def _parse(
        cls, config: Mapping[str, object], folder: Path, names: Names, settings: ModelSettings
    ) -> "ModelConfig":
        written = config
        if text := msgspec.convert(config, _Header).text_config:
            config = text | {key: value for key, value in config.items() if value is not None}
        header = msgspec.convert(config, _Header)
        family: Family | GenericFamily
        if architecture := _native_architecture(header.architectures or [], settings):
            family = msgspec.convert(config, FAMILIES[architecture], strict=False)
            _ = family.rope  # which checks the scaling
        else:
            from trunkline.workers.models.generic import family as generic  # takes seconds

            family = generic.GenericFamily(written, header.architectures or [])
            architecture = family.architecture
        names = None if settings.dummy else names
        declared = declared_quantization(config, folder, names, settings.quantization)
        stored_as = choose_format(declared, settings.quantization)
        if (stored_as or settings.quantization) and not isinstance(family, Family):
            family.check_quantized()
        float16 = (header.dtype or header.torch_dtype) == "float16"
        native = family if isinstance(family, Family) else None
        sees = bool(written.get("vision_config"))
        tower = DeclaredTower(architecture, written, folder, native) if sees else None
        return cls(architecture, family, declared, stored_as, float16, tower)

    @classmethod
    def read(cls, folder: Path, settings: ModelSettings) -> "ModelConfig":
        path = folder / "config.json"
        try:
            config = json.loads(path.read_bytes())  # msgspec refuses the `Infinity` that some hold
            return cls.parse(config, folder, partial(index_tensors, folder), settings)
        except (OSError, ValueError) as error:
            raise StartupError(f"The model of {path} cannot be served: {error}.") from error

    def dtype(self, settings: ModelSettings, *, half_precision: bool) -> torch.dtype:
        if settings.dtype != "auto":
            return _DTYPES[settings.dtype]
        if not half_precision:
            return torch.float32
        return torch.float16 if self.float16 else torch.bfloat16

    def source(self, stored: Listing, settings: ModelSettings) -> Source:
        converts = self.stored_as is None and bool(settings.quantization)
        if isinstance(stored, RandomTensors):
            return DummySource(stored, self.stored_as, self.quantization, converts=converts)
        if not isinstance(self.family, Family):
            stored = self.family.convert(stored)
        return Source(stored, self.stored_as, converts=converts)


class Loaded(NamedTuple):
    model: LanguageModel
    predictor: Predictor | None  # only to draft with
    parameters: Parameters  # of all three
    tower: Tower | None = None


def load_model(
    folder: str | Path,
    settings: ModelSettings,
    device: torch.device,
    kernels: Kernels,
    group: Group,
    adapt: Adapt | None = None,
    *,
    predicts: bool = False,
    sees: bool = False,
    config: ModelConfig | None = None,
    stage: Stage = SOLE_STAGE,
) -> Loaded:
    """`group` has the ranks of this `stage`. `adapt` wraps each projection.

    `predicts` also loads the family's layer for drafting, and `sees` any tower that can be served.
    """
    config, began = config or ModelConfig.read(Path(folder), settings), time.monotonic()
    dtype = config.dtype(settings, half_precision=traits_of(device).half_precision)
    logs = group.rank == 0 and stage.first
    if logs and not isinstance(config.family, Family):
        log.info("%s runs through transformers' modelling code", config.architecture)
    with open_source(folder, settings, device, config) as source:
        weights = Allocator(source, kernels, dtype, device, config.family.ignores)
        try:
            loaded = allocate_model(
                config.family, settings, weights, group, adapt, predicts=predicts, stage=stage
            )
            if sees and config.tower:
                if not (obstacle := config.tower.obstacle(source)):
                    loaded = loaded._replace(tower=config.tower.allocate(weights))
                elif logs:
                    log.warning("The model takes only text. %s", obstacle)
            loaded.parameters.fill(source, show_progress=logs)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The weights do not fit in the free memory of {device}. Free it, or spread them "
                "over more GPUs with --tp-size or --pp-size."
            ) from error
    if logs and settings.dummy:
        log.warning("--load-format dummy: the weights are random, and answers mean nothing")
    elif logs:
        stored = sum(tensor.size for tensor in source.stored.tensors.values())
        log.info("Loaded %.2f GiB of weights in %.1f s", stored / 2**30, time.monotonic() - began)
    return loaded


@contextmanager
def open_source(
    folder: str | Path,
    settings: ModelSettings,
    device: torch.device,
    config: ModelConfig | None = None,
) -> Iterator[Source]:
    """For `Parameters.fill`. `config` is the folder's own, if that has been read."""
    config = config or ModelConfig.read(Path(folder), settings)
    if settings.dummy:
        yield config.source(RandomTensors(device), settings)
        return
    with open_checkpoint(Path(folder), device) as stored:
        yield config.source(stored, settings)


def allocate_model(
    family: "Family | GenericFamily",
    settings: ModelSettings,
    weights: Allocator,
    group: Group,
    adapt: Adapt | None = None,
    *,
    predicts: bool = False,
    stage: Stage = SOLE_STAGE,
) -> Loaded:
    """With parameters that are yet to be filled."""
    if not isinstance(family, Family):
        if stage.count > 1:
            raise StartupError("--pp-size does not work through transformers' code; use --tp-size.")
        if predicts:
            raise StartupError(
                "--speculative-algorithm NEXTN does not work through transformers' code; for this "
                "model use NGRAM or STANDALONE."
            )
        if settings.enable_return_routed_experts:
            raise StartupError(
                "--enable-return-routed-experts does not work through transformers' code."
            )
        return Loaded(family.build(settings, weights, group, adapt), None, weights.parameters)
    positions = _context_length(family, settings.context_length)
    make = partial(Factory, weights, group, family.hidden_size, positions, settings.ep_groups)
    routes = RouteLog(family.num_hidden_layers) if settings.enable_return_routed_experts else None
    layers = stage.layers(family.num_hidden_layers, family.may_begin_stage)
    model = family.build(make(adapt, routes, layers))
    if routes and not routes.top_k:
        raise StartupError("--enable-return-routed-experts needs a model with experts.")
    model.routes = routes
    if not model.all_layers.attention:
        raise StartupError("The model has no attention layer, and only hybrids are served.")
    own = weights.parameters.names()
    try:
        predictor = family.predictor(make(), model) if predicts else None
    except StartupError as error:  # fine-tuned and quantized copies often leave it out
        raise StartupError(
            "--speculative-algorithm NEXTN needs a checkpoint with a prediction layer; for this "
            f"one use another. {error}"
        ) from error
    weights.parameters.optional = weights.parameters.names() - own  # trainers mostly drop them
    return Loaded(model, predictor, weights.parameters)


def _native_architecture(names: Sequence[str], settings: ModelSettings) -> str | None:
    """The first that is in `FAMILIES`, or None for transformers' code. Raises ValueError."""
    name = next((name for name in names if name in FAMILIES), None)
    if not names or (name is None and settings.model_impl == "native"):
        raise ValueError(
            f"its architecture is {' or '.join(names) or 'not named'}, and the native ones are "
            f"{', '.join(FAMILIES)}"
        )
    return None if settings.model_impl == "transformers" else name


def _context_length(family: Family, wanted: int | None) -> int:
    rope = family.rope
    if wanted is not None and wanted > rope.max_length():
        raise StartupError(
            f"--context-length is {wanted:,} but the model's positions end at "
            f"{rope.max_length():,}; lower it, or add a RoPE scaling to config.json."
        )
    return wanted or family.default_length()
