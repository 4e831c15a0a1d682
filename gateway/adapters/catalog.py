"""The names that a request may give as its model, and the adapter that each one means."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trunkline.gateway.errors import ApiError
from trunkline.protocol.adapters import Adapter


class Listed(NamedTuple):
    adapter: Adapter
    since: float


class Catalog:
    """It is in memory, so no request waits for the store. The registry keeps it current."""

    def __init__(self, base_names: Sequence[str]) -> None:
        self.listed: Mapping[str, Listed] = {}
        self._base_names = base_names

    def find(self, model: str | None, lora_path: str | None = None) -> Adapter | None:
        """None for the base model. As in SGLang, an adapter in `model` wins over `lora_path`."""
        if model and model not in self._base_names:
            for name in (model, *(model.removeprefix(f"{base}:") for base in self._base_names)):
                if name in self.listed:
                    return self.listed[name].adapter
            raise self._missing(model, "model")
        if not lora_path:
            return None
        if lora_path in self.listed:
            return self.listed[lora_path].adapter
        for adapter, _ in self.listed.values():
            if adapter.folder == lora_path:
                return adapter
        raise self._missing(lora_path, "lora_path")

    def _missing(self, name: str, field: str) -> ApiError:
        what = "model" if field == "model" else "adapter"
        others = ", and the adapters that /v1/models lists" if self.listed else ""
        return ApiError(
            f"The {what} {name[:200]!r} does not exist. This server has "
            f"{self._base_names[0]!r}{others}.",
            status=404,
            param=field,
            code="model_not_found",
        )
