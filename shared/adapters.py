"""A PEFT adapter's folder: its config, and the digest that says which adapter it holds."""

import hashlib
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from trunkline.protocol.adapters import Adapter, Preloaded
from trunkline.shared.checkpoint import fetch
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.lora import DEFAULT_RANK

T = TypeVar("T")
Rank = Annotated[int, msgspec.Meta(ge=1)]

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MAX_NAME_CHARACTERS = 256
MAX_BYTES = {CONFIG_FILE: 2**20, WEIGHTS_FILE: 2**34}

# Options under which PEFT computes something other than base(x) + scale * B(A(x)).
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_INITS_THAT_CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


class AdapterError(Exception):
    """Why an adapter cannot be served, as a clause."""


class AdapterConfig(msgspec.Struct):
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None

    @property
    def max_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    def rank(self, layer: str) -> int:
        return _matching(self.rank_pattern, layer, self.r)

    def scale(self, layer: str) -> float:
        rank, alpha = self.rank(layer), _matching(self.alpha_pattern, layer, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def parse_config(text: bytes) -> AdapterConfig:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        config = msgspec.convert(fields, AdapterConfig, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise AdapterError(f"its {CONFIG_FILE} is not valid: {error}") from None
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r:.50}, and only LORA is supported")
    if fields.get("bias") not in (None, "none"):
        raise AdapterError("it trains `bias`, which is not supported")
    for option in filter(fields.get, _VARIANTS):
        raise AdapterError(f"it sets `{option}`, which is not supported")
    init = str(fields.get("init_lora_weights")).lower()
    if init.startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise AdapterError(
            f"its `init_lora_weights` is {init!r:.50}, which changes the base model's weights; "
            "have PEFT convert it to plain LoRA"
        )
    return config


@contextmanager
def reading(folder: str, name: str) -> Iterator[Path]:
    """One of an adapter's two files, known to be a plain file of a bearable size."""
    file = Path(folder, name)
    try:
        if not file.is_file():
            pickled = name == WEIGHTS_FILE and Path(folder, "adapter_model.bin").exists()
            hint = "; pickled weights (adapter_model.bin) are not read" if pickled else ""
            raise AdapterError(f"its folder has no {name}{hint}")
        if file.stat().st_size > MAX_BYTES[name]:
            raise AdapterError(f"its {name} is over {MAX_BYTES[name] >> 20:,} MiB")
        yield file
    except OSError as error:
        raise AdapterError(f"its {name} cannot be read: {error.strerror}") from error


def digest_of(name: str, config: bytes, weights_hash: bytes) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode((name, config, weights_hash))).digest()


def identify(name: str, folder: str) -> tuple[Adapter, AdapterConfig]:
    """The adapter that the folder holds now. Only a worker can tell whether it fits the model."""
    with reading(folder, CONFIG_FILE) as file:
        text = file.read_bytes()
    config = parse_config(text)
    with reading(folder, WEIGHTS_FILE) as file, file.open("rb") as stream:
        weights_hash = hashlib.file_digest(stream, "sha256").digest()
    return Adapter(name, folder, digest_of(name, text, weights_hash)), config


def base_names(settings: Settings) -> tuple[str, ...]:
    """What clients may call the model without an adapter, its own name first."""
    api = settings.api
    return api.served_model_name or settings.model.model_path, "default", *api.model_aliases


def check_name(name: str, settings: Settings) -> None:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable():
        raise AdapterError(f"a name has 1 to {MAX_NAME_CHARACTERS} printable characters")
    if name in base_names(settings):
        raise AdapterError("that is a name of the base model")


def preload(settings: Settings) -> Preloaded:
    adapters, ranks = [], [DEFAULT_RANK]
    for name, path in settings.lora.named_paths().items():
        folder = Path(path).expanduser()
        if not folder.is_dir():
            files, cache = [CONFIG_FILE, WEIGHTS_FILE], settings.checkpoint.download_dir
            folder = fetch(path, None, cache, files, show_progress=False)
        try:
            check_name(name, settings)
            adapter, config = identify(name, str(folder.resolve()))
        except AdapterError as error:
            raise StartupError(refusal(name, error)) from None
        adapters.append(adapter)
        ranks.append(config.max_rank)
    return Preloaded(time.time(), tuple(adapters), settings.lora.max_lora_rank or max(ranks))


def refusal(name: str, error: AdapterError) -> str:
    return f"The adapter {name[:MAX_NAME_CHARACTERS]!r} cannot be served: {error}."


def _matching(patterns: Mapping[str, T] | None, layer: str, default: T) -> T:
    """As in PEFT, the first pattern that matches the layer's name from a dot to its end wins."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        except re.error as error:
            raise AdapterError(f"its pattern {pattern!r:.100} is not valid: {error}") from None
    return default
