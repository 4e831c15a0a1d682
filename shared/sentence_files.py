"""What sentence-transformers keeps beside a checkpoint, in its old layout and its new."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")
Mode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Size = Annotated[int, Meta(gt=0)]

# The old layout's switches, in the order in which their vectors are joined.
_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED = Literal["sentence_embedding"]


class Module(Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name. Any other package's code keeps its whole path."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type


class Transformer(Struct, frozen=True):
    """sentence_bert_config.json"""

    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class Defaults(Struct, frozen=True):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


class Pooling(Struct, frozen=True):
    pooling_mode: Mode | tuple[Mode, ...]
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode


class Dense(Struct, frozen=True):
    path: str  # of its folder
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: _POOLED = "sentence_embedding"
    module_output_name: _POOLED | Literal["scores"] | None = None


class Normalize(Struct, frozen=True):
    module_input_name: _POOLED = "sentence_embedding"


class LogitScore(Struct, frozen=True):
    true_token_id: int
    false_token_id: int | None = None


Stage: TypeAlias = Pooling | Dense | Normalize | LogitScore
_KINDS: dict[str, type[Stage]] = {
    "Pooling": Pooling,
    "Dense": Dense,
    "Normalize": Normalize,
    "LogitScore": LogitScore,
}


def read_json(folder: Path, name: str, shape: type[T], absent: str = "{}") -> T:
    """Raises ValueError with the file's name."""
    path = folder / name
    try:
        value = json.loads(path.read_bytes() if path.exists() else absent)
        return msgspec.convert(value, shape, strict=False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"its {name} cannot be read: {error}") from None


def read_modules(folder: Path) -> list[Module]:
    return read_json(folder, "modules.json", list[Module], "[]")


def read_module(folder: Path, module: Module) -> Stage:
    """Raises ValueError."""
    if module.kind not in _KINDS:
        raise ValueError(
            f"its modules.json lists {module.type}, and only Transformer, {', '.join(_KINDS)} are "
            "supported"
        )
    name = str(Path(module.path, "config.json"))
    if module.kind != "Normalize" and not (folder / name).is_file():
        raise ValueError(f"its modules.json lists {module.kind}, but there is no {name}")
    fields = read_json(folder, name, dict[str, Any])
    modes = [mode for switch, mode in _SWITCHES.items() if fields.get(switch)]
    implied = {"pooling_mode": modes or "mean", "path": module.path}
    try:
        return msgspec.convert(implied | fields, _KINDS[module.kind])
    except msgspec.ValidationError as error:
        raise ValueError(f"its {name} is not supported: {error}") from None
