"""Finds a checkpoint's image processor, and reads its configs."""

import json
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from trunkline.gateway.images.processors.base import Processor
from trunkline.gateway.images.processors.gemma import Gemma3, Gemma4
from trunkline.gateway.images.processors.idefics import Idefics3
from trunkline.gateway.images.processors.mistral import Mistral3
from trunkline.gateway.images.processors.qwen import Qwen
from trunkline.shared.child import StartupError

PROCESSORS: dict[str, type[Processor]] = {  # by `model_type`
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen2_5_vl": Qwen,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "smolvlm": Idefics3,
}
_ASSUMED = {"do_resize": True, "do_center_crop": False}


class UnknownProcessor(Exception):
    """The model has a vision tower, and its images cannot be prepared as it expects."""


def read_processor(
    folder: Path, tokenizer: Tokenizer, overrides: dict[str, Any]
) -> Processor | None:
    """None for a model without a vision tower."""
    model = _read(folder / "config.json")
    if not (tower := model.get("vision_config")) or not isinstance(tower, dict):
        return None
    if (family := PROCESSORS.get(name := str(model.get("model_type")))) is None:
        raise UnknownProcessor(f"images are not supported for models of type {name}")
    outer = _read(folder / "processor_config.json")
    inner = outer.get("image_processor") or _read(folder / "preprocessor_config.json")
    given = inner | outer if inner and isinstance(inner, dict) else {}
    fields = {k: value for k, value in family.completed(given, model).items() if value is not None}
    if not fields:
        raise UnknownProcessor("the checkpoint has no preprocessor_config.json")
    for key, assumed in _ASSUMED.items():
        if fields.get(key, assumed) != assumed:
            raise UnknownProcessor(f"its image processor's `{key}` is {json.dumps(fields[key])}")
    try:
        processor = msgspec.convert(fields, family, strict=False)
    except msgspec.ValidationError as error:
        raise UnknownProcessor(f"its image processor's config is unusual: {error}") from None
    _check_tokens(processor, tokenizer, model)
    return _adjusted(processor, fields, overrides) if overrides else processor


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UnknownProcessor(f"{path.name} is not a JSON object: {error}") from None


def _check_tokens(processor: Processor, tokenizer: Tokenizer, model: dict[str, Any]) -> None:
    """Text is cut before the image token, which must therefore ignore its neighbours."""
    name = processor.image_token
    own = tokenizer.token_to_id(name)
    token = None if own is None else tokenizer.get_added_tokens_decoder().get(own)
    if token is None or token.lstrip or token.single_word:
        raise UnknownProcessor(f"its tokenizer has no special token {name}")
    if (given := model.get("image_token_id", model.get("image_token_index", own))) != own:
        raise UnknownProcessor(f"{name} is {own} in its tokenizer, and {given} in config.json")


def _adjusted(processor: Processor, fields: dict[str, Any], overrides: dict[str, Any]) -> Processor:
    if unknown := overrides.keys() - processor.adjustable:
        raise StartupError(
            f"--mm-processor-kwargs has {min(unknown)!r}; for this model it takes "
            f"{', '.join(processor.adjustable) or 'nothing'}."
        )
    if "size" in overrides:  # which these would override in turn
        fields = fields | {"min_pixels": None, "max_pixels": None}
    try:
        return msgspec.convert(fields | overrides, type(processor), strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"--mm-processor-kwargs is wrong: {error}.") from None
