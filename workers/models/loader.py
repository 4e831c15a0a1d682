"""From a checkpoint's folder to this rank's share of the model."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
import torch

from shared.child import StartupError
from shared.settings.model import ModelSettings
from shared.tensor_index import index_tensors
from workers.kernels.interface import Kernels
from workers.layers.factory import Adapt, Factory
from workers.layers.rope import Rope
from workers.layers.weights import Source, open_weights
from workers.models.decoder import Model
from workers.models.deepseek_v2 import DeepseekV2
from workers.models.deepseek_v3 import DeepseekV3
from workers.models.family import Family
from workers.models.gpt_oss import GptOss
from workers.models.granite import Granite, Granite4
from workers.models.granite_moe import GraniteMoe
from workers.models.llama import Llama
from workers.models.longcat_flash import LongcatFlash
from workers.models.mistral import Mistral
from workers.models.mixtral import Mixtral
from workers.models.qwen2 import Qwen2
from workers.models.qwen3 import Qwen3
from workers.models.qwen3_moe import Qwen3Moe
from workers.models.smollm3 import SmolLM3
from workers.parallel.group import Group
from workers.quantization.declared import declared_quantization
from workers.quantization.formats import choose_format
from workers.quantization.source import Quantized

__all__ = ["FAMILIES", "Model", "known_architecture", "load_model"]

FAMILIES: Mapping[str, type[Family]] = {
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "GptOssForCausalLM": GptOss,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "GraniteMoeHybridForCausalLM": Granite4,
    "LlamaForCausalLM": Llama,
    "LongcatFlashForCausalLM": LongcatFlash,
    "MinistralForCausalLM": Mistral,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "SmolLM3ForCausalLM": SmolLM3,
}

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class _Header(msgspec.Struct):
    """The fields of config.json that mean the same in every family."""

    architectures: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None  # its name before transformers 5


def load_model(
    folder: str | Path,
    settings: ModelSettings,
    device: torch.device,
    kernels: Kernels,
    group: Group,
    adapt: Adapt | None = None,
    *,
    predicts: bool = False,
) -> Model:
    """`adapt` wraps each projection. `predicts` also loads the family's layer for drafting."""
    path = Path(folder, "config.json")
    try:
        config = json.loads(path.read_bytes())  # msgspec refuses the `Infinity` that some hold
        header = msgspec.convert(config, _Header)
        architecture = known_architecture(header.architectures or [])
        family = msgspec.convert(config, FAMILIES[architecture], strict=False)
        names = partial(index_tensors, path.parent)
        declared = declared_quantization(config, path.parent, names, settings.quantization)
        stored_as = choose_format(declared, settings.quantization)
        positions = _context_length(family.rope, settings.context_length)
    except (OSError, ValueError) as error:
        raise StartupError(f"The model of {path} cannot be served: {error}.") from error

    dtype = _dtype(header, settings, device)
    with open_weights(path.parent, dtype, device, show_progress=group.rank == 0) as stored:
        weights: Source = stored
        if stored_as is not None or settings.quantization:
            weights = Quantized(stored, stored_as, packs=kernels.packed is not None)
        sizes = family.hidden_size, positions, settings.expert_teams
        try:
            model = family.build(Factory(weights, kernels, group, *sizes, adapt))
            if predicts:
                model.predictor = family.predictor(Factory(weights, kernels, group, *sizes), model)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The weights do not fit in the free memory of {device}. Free it, or spread them "
                "over more GPUs with --tp-size."
            ) from error
        unused = [name for name in weights.unread() if not family.ignores(name)]
    if unused:
        raise StartupError(
            f"The checkpoint holds tensors that {path} has no use for, such as {unused[0]}. "
            "Are they from the same model?"
        )
    return model


def known_architecture(names: Sequence[str]) -> str:
    """The first that is in `FAMILIES`. Raises ValueError."""
    name = next((name for name in names if name in FAMILIES), None)
    if name is None:
        raise ValueError(
            f"its architecture is {' or '.join(names) or 'not named'}, and the known ones are "
            f"{', '.join(FAMILIES)}"
        )
    return name


def _context_length(rope: Rope, wanted: int | None) -> int:
    if wanted is not None and wanted > rope.max_length():
        raise StartupError(
            f"--context-length is {wanted:,} but the model's positions end at "
            f"{rope.max_length():,}; lower it, or add a RoPE scaling to config.json."
        )
    return wanted or rope.default_length()


def _dtype(header: _Header, settings: ModelSettings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return _DTYPES[settings.dtype]
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if (header.dtype or header.torch_dtype) == "float16" else torch.bfloat16
