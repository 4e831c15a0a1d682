"""Trunkline, an LLM inference server."""

import importlib
from typing import TYPE_CHECKING

from trunkline.server import Server, ServerError

__all__ = [
    "LLM",
    "LoRARequest",
    "SamplingParams",
    "Server",
    "ServerError",
    "StructuredOutputsParams",
]

if TYPE_CHECKING:
    from trunkline.offline.llm import LLM
    from trunkline.offline.params import LoRARequest, SamplingParams, StructuredOutputsParams
else:

    def __getattr__(name: str) -> object:
        """Every process imports this package, and few need the offline interface."""
        if name not in __all__:
            raise AttributeError(f"module 'trunkline' has no attribute {name!r}")
        module = "llm" if name == "LLM" else "params"
        return vars(importlib.import_module(f"trunkline.offline.{module}"))[name]
