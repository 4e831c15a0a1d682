"""Settings of LoRA adapters."""

import json
from dataclasses import dataclass

from trunkline.shared.settings.declare import setting

DEFAULT_RANK = 16


@dataclass(frozen=True)
class LoraSettings:
    enable_lora: bool = setting(
        False, "Serve LoRA adapters. --lora-paths and --allowed-lora-dirs imply it."
    )
    lora_paths: tuple[str, ...] = setting(
        (),
        "PEFT adapters to serve from the start, each as NAME=PATH, where the path is a folder or a "
        "Hub name.",
        aliases=("--lora-modules",),
    )
    allowed_lora_dirs: tuple[str, ...] = setting(
        (), "The folders from within which /load_lora_adapter may load an adapter."
    )
    max_loras_per_batch: int = setting(
        8,
        "How many adapters a worker holds on its device, and so can run in one step.",
        aliases=("--max-loras",),
        minimum=1,
        maximum=256,
    )
    max_loaded_loras: int = setting(
        32,
        "How many adapters a worker keeps in host memory; never fewer than on its device.",
        aliases=("--max-cpu-loras",),
        minimum=1,
    )
    max_lora_rank: int | None = setting(
        None,
        "The highest rank that an adapter may have. Default: the highest in --lora-paths, and at "
        f"least {DEFAULT_RANK}.",
        minimum=1,
        maximum=512,
    )

    def __post_init__(self) -> None:
        self.named_paths()

    @property
    def enabled(self) -> bool:
        return self.enable_lora or bool(self.lora_paths or self.allowed_lora_dirs)

    def named_paths(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for name, path in map(_name_and_path, self.lora_paths):
            if paths.setdefault(name, path) != path:
                raise ValueError(f"--lora-paths names two adapters {name!r}")
        return paths


def _name_and_path(text: str) -> tuple[str, str]:
    """Also reads a bare path, which is its own name, and SGLang's and vLLM's JSON."""
    if text.startswith("{"):
        try:
            fields = json.loads(text)
        except ValueError:
            fields = {}
        name, path = (fields.get(key) or fields.get(f"lora_{key}") for key in ("name", "path"))
    else:
        name, equals, path = text.partition("=")
        path = path if equals else name
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise ValueError(f"--lora-paths takes NAME=PATH, not {text!r}")
    return name, path
