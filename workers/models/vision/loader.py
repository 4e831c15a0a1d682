"""From a checkpoint's configs to its tower, or to the reason why it serves only text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from trunkline.shared.checkpoint import image_processor_config
from trunkline.shared.child import StartupError
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.family import Family
from trunkline.workers.models.vision.config import Vision
from trunkline.workers.models.vision.factory import TowerFactory
from trunkline.workers.models.vision.gemma3 import Gemma3Vision
from trunkline.workers.models.vision.gemma4 import Gemma4Vision
from trunkline.workers.models.vision.idefics3 import Idefics3Vision
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.models.vision.mistral3 import Mistral3Vision
from trunkline.workers.models.vision.qwen2_5_vl import Qwen25VlVision
from trunkline.workers.models.vision.qwen3_vl import Qwen3VlVision, Qwen35Vision
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import TOWERS
from trunkline.workers.weights.source import Source

VISION_FAMILIES: Mapping[str, type[Vision]] = {
    "Gemma3ForConditionalGeneration": Gemma3Vision,
    "Gemma4ForConditionalGeneration": Gemma4Vision,
    "Idefics3ForConditionalGeneration": Idefics3Vision,
    "Mistral3ForConditionalGeneration": Mistral3Vision,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VlVision,
    "Qwen3VLForConditionalGeneration": Qwen3VlVision,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlVision,
    "Qwen3_5ForConditionalGeneration": Qwen35Vision,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Vision,
    "SmolVLMForConditionalGeneration": Idefics3Vision,
}
# Beside a vision tower: one for sound, SigLIP's own head, and what follows from the config.
_UNUSED = re.compile(r"audio|vision_tower\.head\.|\.(inv_freq|position_ids)$")


@dataclass(frozen=True)
class DeclaredTower:
    """That of a config.json with a `vision_config`."""

    architecture: str
    config: Mapping[str, object]
    folder: Path
    text: Family | None  # None: it runs through transformers' code

    def obstacle(self, source: Source) -> str | None:
        """Why the model can take no images, if it cannot. It allocates nothing."""
        meta = torch.device("meta")
        trial = Allocator(source, PlainKernels(), torch.float32, meta, _is_unused)
        try:
            self.allocate(trial)
            trial.parameters.used(source, filter(TOWERS.match, source.stored.tensors))
        except (ValueError, StartupError) as error:
            return str(error)
        return None

    def allocate(self, weights: Allocator) -> Tower:
        """Raises ValueError or StartupError, unless it has no `obstacle`."""
        kind = VISION_FAMILIES.get(self.architecture)
        if kind is None:
            raise ValueError(f"The vision tower of {self.architecture} is not supported.")
        if self.text is None:
            raise ValueError("--model-impl transformers runs no vision tower.")
        processor = image_processor_config(self.folder)
        if not processor and kind.needs_processor_config:
            raise ValueError("The checkpoint has no preprocessor_config.json.")
        try:
            normalization = msgspec.convert(_given(processor), kind.normalization, strict=False)
            make = TowerFactory(weights, normalization)
            older = {"image_token_id": self.config.get("image_token_index")}
            config = _given(older) | _given(self.config)
            return msgspec.convert(config, kind, strict=False).build(make, self.text)
        except ValueError as error:
            raise ValueError(f"Its vision tower is unusual: {error}.") from error


def _given(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _is_unused(tensor: str) -> bool:
    return _UNUSED.search(tensor) is not None
