"""A checkpoint's config.json, under `--json-model-override-args`."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from trunkline.shared.child import StartupError

Fields: TypeAlias = dict[str, Any]

_ROPE_FIELDS = ("rope_scaling", "rope_parameters")
_ROPE_OVERRIDES = (*_ROPE_FIELDS, "rope_theta")
# These stand among a scaling's fields, but describe the model under any scaling.
_LASTING = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
_FULL = "full_attention"


def read_config(folder: Path, overrides: Fields | None) -> Fields:
    path = folder / "config.json"
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{path} cannot be read as a JSON object: {error}") from None
    if not overrides:
        return config
    text, nested = config.get("text_config"), overrides.get("text_config", {})
    if isinstance(text, dict) and isinstance(nested, dict):  # a vision-language model's decoder
        # Some repeat its RoPE outside, where that would hide a new one.
        text |= {key: config[key] for key in _ROPE_OVERRIDES if config.get(key)}
        text = _overridden(text, _only(overrides, *_ROPE_OVERRIDES) | nested)
        return _without(config | overrides, *_ROPE_OVERRIDES) | {"text_config": text}
    return _overridden(config, overrides)


def _overridden(config: Fields, overrides: Fields) -> Fields:
    by_type = config.get("rope_parameters")
    if isinstance(by_type, dict) and isinstance(by_type.get(_FULL), dict):
        return _overridden_by_type(config, overrides)
    given = [field for field in _ROPE_FIELDS if field in overrides]
    for field in _ROPE_FIELDS:
        stored = config.pop(field, None) if given else config.get(field)
        if not isinstance(stored, dict):
            continue
        # transformers 5 keeps the base beside the scaling. A new scaling must not lose it, and a
        # new base must not be hidden by it.
        if "rope_theta" in stored:
            config["rope_theta"] = stored.pop("rope_theta")
        overrides = overrides | {each: _rescaled(stored, overrides[each]) for each in given}
    return config | overrides


def _overridden_by_type(config: Fields, overrides: Fields) -> Fields:
    """Gemma's RoPE differs by layer type. A base or a scaling is for the layers with no window."""
    by_type = config["rope_parameters"]
    if isinstance(whole := overrides.get("rope_parameters"), dict) and _FULL in whole:
        by_type, overrides = by_type | whole, _without(overrides, "rope_parameters")
    full = _overridden({"rope_parameters": by_type[_FULL]}, _only(overrides, *_ROPE_OVERRIDES))
    scaling = full.get("rope_scaling") or full.get("rope_parameters") or {"rope_type": "default"}
    if not isinstance(scaling, dict):
        return config | overrides  # which the loader refuses
    by_type = by_type | {_FULL: _only(full, "rope_theta") | scaling}
    return config | _without(overrides, *_ROPE_OVERRIDES) | {"rope_parameters": by_type}


def _rescaled(stored: Fields, scaling: object) -> object:
    lasting = _only(stored, *_LASTING)
    if "llama_4_scaling_beta" in lasting:  # which counts positions in these
        lasting |= _only(stored, "original_max_position_embeddings")
    if not lasting or not isinstance(scaling, dict | None):
        return scaling
    scaling = scaling or {"rope_type": "default"}
    if stored.get("rope_type") == "proportional" != scaling.get("rope_type", scaling.get("type")):
        raise StartupError(
            "This model's RoPE is `proportional`, which no other scaling can replace; leave out "
            "--rope-scaling."
        )
    return lasting | scaling


def _only(fields: Fields, *keys: str) -> Fields:
    return {key: fields[key] for key in keys if key in fields}


def _without(fields: Fields, *keys: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}
