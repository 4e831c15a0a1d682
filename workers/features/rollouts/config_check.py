"""Whether a folder's config.json describes the served model, so that only its weights differ."""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

# Saving a checkpoint changes the fields with these words, and none changes what is computed.
_INCIDENTAL = ("_name_or_path", "_version", "dtype", "use_cache", "_token_id")


class ConfigCheck:
    def __init__(self, served: Path, overridden: Iterable[str]) -> None:
        self._fields, self._ignored = _read(served), [*_INCIDENTAL]
        if overridden:
            self._ignored += *overridden, "rope", "max_position_embeddings"

    def check(self, folder: Path) -> None:
        """Raises ValueError."""
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} is not a folder with a config.json on the worker's machine")
        theirs = _read(folder)
        differs = self._difference(self._fields, {}, theirs)
        if differs and (field := self._difference(self._fields, self._as_saved, theirs)):
            raise ValueError(
                f"{folder}/config.json has another `{field}` than the served model, and an update "
                "changes only weights; start new workers on it"
            )

    @cached_property
    def _as_saved(self) -> dict[str, Any]:
        """transformers renames or derives some values as it reads them, and saves them so."""
        from transformers import CONFIG_MAPPING  # takes seconds

        if (kind := self._fields.get("model_type")) not in CONFIG_MAPPING:
            return {}
        config = CONFIG_MAPPING[kind].from_dict(deepcopy(self._fields))
        return dict(json.loads(config.to_json_string(use_diff=False)))

    def _difference(
        self, ours: Mapping[str, Any], saved: Mapping[str, Any], theirs: Mapping[str, Any]
    ) -> str | None:
        """A field that both have, with other values. Their writers differ in the rest."""
        for name, own in ours.items():
            if any(word in name for word in self._ignored):
                continue
            other = theirs.get(name)
            if isinstance(own, dict) and isinstance(other, dict):
                if inner := self._difference(own, saved.get(name) or {}, other):
                    return f"{name}.{inner}"
            elif own is not None and other not in (None, own, saved.get(name)):
                return name
        return None


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder}/config.json is no JSON object: {error}") from error
