"""Reads what a model's folder says about text: its tokenizer, template and sampling defaults."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trunkline.shared.child import StartupError


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Tokenizer
    templates: dict[str, str]  # by name: "default", and sometimes "tool_use"
    named_tokens: dict[str, str]  # "bos_token" and its kin, which templates use
    generation_config: dict[str, Any]
    eos_ids: tuple[int, ...]
    folder: Path | None = None


def read_model_files(model_folder: str, chat_template: str | None = None) -> ModelFiles:
    folder = Path(model_folder)
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    config = _read_json(folder / "special_tokens_map.json")
    config |= _read_json(folder / "tokenizer_config.json")
    named = {
        name: token
        for name, value in config.items()
        if name.endswith("_token")
        and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
    }
    generation = _read_json(folder / "generation_config.json")
    eos: set[int] = set()
    for ids in (
        generation.get("eos_token_id"),
        _read_json(folder / "config.json").get("eos_token_id"),
        tokenizer.token_to_id(named.get("eos_token", "")),
    ):
        if ids is not None:
            eos.update(ids if isinstance(ids, list) else [ids])
    templates = _override(chat_template) if chat_template else _templates(folder, config)
    return ModelFiles(tokenizer, templates, named, generation, tuple(sorted(eos)), folder)


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"Cannot read the tokenizer {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from None


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: path.read_text("utf-8-sig") for name, path in paths.items()}
    tokenizers, processors = _inline(config), _inline(_read_json(folder / "chat_template.json"))
    if processors and "default" in tokenizers:
        # As in vLLM: Qwen2.5-VL's processor has the one for images, its tokenizer that for tools.
        tokenizers.setdefault("tool_use", tokenizers["default"])
    return tokenizers | processors


def _inline(config: dict[str, Any]) -> dict[str, str]:
    given = config.get("chat_template") or []
    if isinstance(given, str):
        return {"default": given}
    return {entry["name"]: entry["template"] for entry in given}


def _override(value: str) -> dict[str, str]:
    if "{{" in value or "{%" in value:
        return {"default": value}
    try:
        return {"default": Path(value).read_text("utf-8-sig")}
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--chat-template takes a Jinja file or Jinja text, and {value!r} is neither: {error}"
        ) from None
