"""Finds a checkpoint's `quantization_config`, which older tools kept in other places."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from trunkline.workers.weights.quantization.formats import choose_format

# Lists the tensors, where a config leaves a doubt. None: there are none, and configs are believed.
Names: TypeAlias = Callable[[], Iterable[str]] | None


class _Places(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: Any = None  # compressed-tensors' first name for it


def declared_quantization(
    config: Mapping[str, object], folder: Path, names: Names, asked: str | None
) -> dict[str, Any]:
    """Empty for a plain checkpoint. `asked` is `--quantization`. Raises ValueError."""
    declared = _in_configs(config, folder, names)
    if asked == "w8a8_int8" and not declared and _stores(names, (".weight_scale",)):
        return {"quant_method": asked}  # such checkpoints are published without a config
    if asked == "fp8" and (named := choose_format(declared, None)):
        # The config may have outlived its weights, or describe only the KV cache.
        return declared if _stores(names, named.suffixes) else {}
    return declared


def _in_configs(config: Mapping[str, object], folder: Path, names: Names) -> dict[str, Any]:
    places = msgspec.convert(config, _Places)
    if declared := places.quantization_config:
        method = declared.get("quant_method", declared.get("quant_library"))
        # Its early releases name no method, and a mixture may keep that of its FP8 original.
        implied = "quantized_layers" in declared if method else "quant_algo" in declared
        return _from_modelopt(declared) if method == "modelopt" or implied else declared
    # A model that was turned back into 16 bits may well have kept these.
    older = _under_older_names(places, folder)
    if older and _stores(names, ("_scale", "_scale_inv")):
        return older
    older = _from_gptq_or_awq(folder)
    return older if older and _stores(names, (".qweight",)) else {}


def _under_older_names(places: _Places, folder: Path) -> dict[str, Any]:
    match places.compression_config:
        case {"quant_method": "compressed-tensors"}:
            return dict(places.compression_config)
    match _read_file(folder / "hf_quant_config.json"):
        case {"quantization": dict(described)}:
            kept = described.keys() & {"quant_algo", "quantized_layers", "exclude_modules"}
            return _from_modelopt({key: described[key] for key in kept})
    return {}


def _from_modelopt(described: dict[str, Any]) -> dict[str, Any]:
    """A mixture with 4-bit integers, or one that lists no layers, is TensorRT-LLM's `w4afp8`."""
    if isinstance(nested := described.get("quantization"), dict):  # as in hf_quant_config.json
        described = nested | described
    if described.get("quant_algo") == "MIXED_PRECISION":
        layers = described.get("quantized_layers")
        schemes = layers.values() if isinstance(layers, dict) else ()
        used = {str(each.get("quant_algo")) for each in schemes if isinstance(each, dict)}
        if not used or {each for each in used if not each.startswith("FP8")} == {"W4A8_AWQ"}:
            return {"quant_method": "w4afp8"}
    return described | {"quant_method": "modelopt"}


def _from_gptq_or_awq(folder: Path) -> dict[str, Any]:
    """AutoGPTQ's and AutoAWQ's own files, which at first named no method."""
    match _read_file(folder / "quantize_config.json") or _read_file(folder / "quant_config.json"):
        case {"w_bit": bits, "q_group_size": size} as described:
            return {"quant_method": "awq", "bits": bits, "group_size": size, **described}
        case {"bits": _} as described:
            return {"quant_method": "gptq", "group_size": -1, **described}
    return {}


def _read_file(file: Path) -> Any:
    try:
        return msgspec.json.decode(file.read_bytes())
    except (OSError, msgspec.DecodeError):
        return None


def _stores(names: Names, suffixes: tuple[str, ...]) -> bool:
    return names is None or any(name.endswith(suffixes) for name in names())
