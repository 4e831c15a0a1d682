"""From a config.json to a model of transformers', or to the reason why it cannot be served."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import transformers

from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.layers.factory import Adapt
from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.assembly import Assembly, Findings
from trunkline.workers.models.generic.checks import check_attention, check_independence
from trunkline.workers.models.generic.model import GenericModel
from trunkline.workers.models.generic.outline import (
    MetaModel,
    check_any_length,
    draw_outline,
    is_experts,
)
from trunkline.workers.models.generic.patterns import find_patterns
from trunkline.workers.models.generic.sharding import check_shares, plan_shares
from trunkline.workers.models.generic.skeleton import Unsupported
from trunkline.workers.models.generic.stored import ConvertedListing
from trunkline.workers.models.generic.twin import Twin
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Listing

# Constants that older releases of transformers stored, and layers that predict further tokens.
_UNUSED = r"\.inv_freq$|\.position_ids$|\.(attn|attention)\.(masked_)?bias$|(^|\.)mtp[._]"


class GenericFamily:
    def __init__(self, config: Mapping[str, Any], architectures: Sequence[str]) -> None:
        """Raises ValueError."""
        self.architecture = architectures[0]
        with _explained(self.architecture):
            self._config, self._has_towers = _text_config(config, architectures)
            self._skeleton = skeleton.build(self._config, torch.float32)
        ignored = self._skeleton._keys_to_ignore_on_load_unexpected or ()
        self._ignored = re.compile("|".join([_UNUSED, *ignored]))
        self._examined = cache(self._examine)

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""
        in_layer = tensor.startswith(f"{self._skeleton.base_model_prefix}.layers.")
        return bool(self._ignored.search(tensor)) or (self._has_towers and not in_layer)

    def convert(self, stored: Listing) -> Listing:
        return ConvertedListing(stored, self._skeleton)

    def check_quantized(self) -> None:
        """Raises ValueError unless its weights may be quantized."""
        for name, module in self._skeleton.named_modules():
            if is_experts(module) or isinstance(module, transformers.Conv1D):
                raise Unsupported(
                    f"{self.architecture} runs through transformers' code, where quantization "
                    f"covers plain linear layers only, and not {name}"
                )

    def build(
        self, settings: ModelSettings, weights: Allocator, group: Group, adapt: Adapt | None
    ) -> GenericModel:
        """Raises StartupError."""
        try:
            found = self.examine(settings, weights.dtype, group.rank, group.size)
        except Unsupported as error:
            raise StartupError(f"The model cannot be served: {error}.") from error
        return Assembly(self._config, found, weights, group, adapt).assemble()

    def examine(
        self, settings: ModelSettings, dtype: torch.dtype, rank: int, ranks: int
    ) -> Findings:
        """Raises ValueError."""
        with _explained(self.architecture), torch.inference_mode():
            if settings.ep_groups > 1:
                raise Unsupported("expert parallelism needs a family of ours; use --tp-size alone")
            context = _context_length(self._config, settings.context_length)
            return self._examined(dtype, context, rank, ranks)

    def _examine(self, dtype: torch.dtype, context: int, rank: int, ranks: int) -> Findings:
        outline = draw_outline(meta := MetaModel(self._config, dtype))
        twin = Twin(self._config, outline)
        check_independence(twin, context)
        shapes = check_attention(twin, context)
        check_any_length(meta, outline, context)
        patterns, shares = find_patterns(twin, shapes, context), {}
        if ranks > 1:
            shares = plan_shares(twin, patterns, rank, ranks)
            shapes = check_shares(twin, shares, shapes, context)
        return Findings(context, outline, patterns, shapes, shares)


@contextmanager
def _explained(architecture: str) -> Iterator[None]:
    lead = f"its architecture is {architecture}, which cannot run through transformers' code"
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"{lead}: {error}") from error
    except Exception as error:  # hundreds of models' code may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise Unsupported(f"{lead}: a trial of it fails ({cause})") from error


def _text_config(fields: Mapping[str, Any], architectures: Sequence[str]) -> tuple[Any, bool]:
    """The decoder's config, and whether the checkpoint has more than that decoder."""
    kind, decoders = fields.get("model_type"), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    release = f"transformers {transformers.__version__}"
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            f"{release} has no model_type {kind!r}, and a model's own code never runs"
        )
    if transformers.CONFIG_MAPPING[kind] not in decoders:
        raise Unsupported(f"{release} has no causal language model of the type {kind!r}")
    # An implementation's name may be that of a kernel on the Hub, which would be fetched and run.
    dropped = re.compile("_implementation|^(auto_map|quantization_config|output_.*s)$")
    kept = {key: value for key, value in fields.items() if not dropped.search(key)}
    kept = transformers.PreTrainedConfig._decode_special_floats(kept) | {"return_dict": True}
    whole = transformers.CONFIG_MAPPING[kind].from_dict(kept)
    text = whole.get_text_config() if "text_config" in whole.sub_configs else whole
    if type(text) not in decoders:
        raise Unsupported(f"{release} has no causal language model of its text_config")
    decoder = decoders[type(text)]
    if text is whole and decoder.__name__ not in architectures:
        raise Unsupported(f"the causal language model of the type {kind!r} is {decoder.__name__}")
    if not hasattr(sys.modules[decoder.__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise Unsupported("none of its layers uses transformers' attention interface")
    if getattr(whole, "tie_word_embeddings", False):  # which a text config may leave to it
        text.tie_word_embeddings = True
    return text, text is not whole


def _context_length(config: Any, wanted: int | None) -> int:
    most = getattr(config, "max_position_embeddings", None) or wanted or 2048
    ropes = getattr(config, "rope_parameters", None) or {}
    why, way_out = "its positions end", ", or raise max_position_embeddings in config.json"
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, dict))]:
        if rope.get("rope_type") == "longrope":
            most = min(most, rope["original_max_position_embeddings"])
            why, way_out = "its RoPE changes with a request's length", ""
    if wanted and wanted > most:
        raise Unsupported(
            f"--context-length is {wanted:,} but {why} at {most:,}; lower it{way_out}"
        )
    return wanted or most
