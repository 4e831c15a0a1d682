"""From the folder of an EAGLE head to this rank's share of it."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.layers.factory import Factory
from trunkline.workers.models.decoder import Model
from trunkline.workers.models.eagle import Eagle, parse_head
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.loader import ModelConfig, open_source
from trunkline.workers.models.predictor import Predictor
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.quantization.declared import Names, declared_quantization
from trunkline.workers.weights.quantization.formats import choose_format


def head_config(
    written: Mapping[str, object],
    folder: Path,
    names: Names,
    settings: ModelSettings,
    *,
    eagle3: bool,
) -> ModelConfig:
    """As `ModelConfig.parse`."""
    head = parse_head(written, eagle3=eagle3)
    declared = declared_quantization(written, folder, None if settings.dummy else names, None)
    return ModelConfig(type(head).__name__, head, declared, choose_format(declared, None), False)


def allocate_head(
    config: ModelConfig, model: LanguageModel, weights: Allocator, group: Group
) -> Predictor:
    head = config.family
    assert isinstance(head, Eagle)
    if not isinstance(model, Model):
        raise StartupError(
            "A head does not work through transformers' code; for this model use NGRAM or "
            "STANDALONE."
        )
    # At the model's length. Heads' configs give the one that they were trained at.
    return head.predictor(Factory(weights, group, head.hidden_size, model.context_length, 1), model)


def load_head(
    folder: Path,
    settings: ModelSettings,
    model: LanguageModel,
    device: torch.device,
    kernels: Kernels,
    group: Group,
    *,
    eagle3: bool,
) -> Predictor:
    path, names = folder / "config.json", partial(index_tensors, folder)
    try:
        config = head_config(json.loads(path.read_bytes()), folder, names, settings, eagle3=eagle3)
    except (OSError, ValueError) as error:
        raise StartupError(f"The head of {path} cannot be served: {error}.") from error
    with open_source(folder, settings, device, config) as source:
        weights = Allocator(source, kernels, model.dtype, device, config.family.ignores)
        predictor = allocate_head(config, model, weights, group)
        weights.parameters.fill(source)
    return predictor
