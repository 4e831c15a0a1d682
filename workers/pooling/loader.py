"""From a checkpoint to a pooling model: an encoder or a decoder, and the layers after pooling."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.child import StartupError
from trunkline.shared.pooling import PoolingConfig, sees_both_ways
from trunkline.shared.sentence_files import Dense
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.layers.heads import ACTIVATIONS, Stage, dense
from trunkline.workers.models.encoders.bert import Bert, DistilBert, Roberta
from trunkline.workers.models.encoders.family import Encoder, EncoderFamily
from trunkline.workers.models.encoders.modernbert import ModernBert
from trunkline.workers.models.family import Family
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.loader import ModelConfig, allocate_model
from trunkline.workers.models.registry import FAMILIES
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Listing, Part
from trunkline.workers.weights.quantization.declared import Names
from trunkline.workers.weights.source import Source

ENCODERS: Mapping[str, type[EncoderFamily]] = {
    "Bert": Bert,
    "Camembert": Roberta,
    "DistilBert": DistilBert,
    "ModernBert": ModernBert,
    "Roberta": Roberta,
    "XLMRoberta": Roberta,
}
# The tensors of the checkpoint's folder of this name; "" is its own.
Opener: TypeAlias = Callable[[str], AbstractContextManager[Listing]]

_TASK_SUFFIX = re.compile(r"(Text)?(Model|ForRewardModel|For(Sequence|Token)Classification)$")
_ENCODER_PREFIX = re.compile(r"^(bert|distilbert|model|roberta)\.")
# Heads for other tasks, and constants.
_UNUSED = re.compile(
    r"(classifier|cls|decoder|head|lm_head|pooler|pre_classifier|score|vocab_\w+)\."
    r"|embeddings\.(position|token_type)_ids"
)
_LABEL_HEAD = "head.labels"  # the language model's, which the model is built without
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class EncoderModel(NamedTuple):
    forward: Encoder
    family: EncoderFamily
    dtype: torch.dtype
    context_length: int


class PoolingModel(NamedTuple):
    network: EncoderModel | LanguageModel
    head: list[Stage]
    vector_size: int
    nbytes: int


@dataclass(frozen=True)
class Target:
    """Where a model is built. On the meta device it is only checked."""

    device: torch.device
    kernels: Kernels
    group: Group
    half_precision: bool


@dataclass(frozen=True)
class DeclaredModel:
    """What a pooling model's configs say."""

    pooling: PoolingConfig
    config: ModelConfig | EncoderFamily
    bfloat16: bool  # it was trained so, and may overflow float16

    @classmethod
    def parse(
        cls,
        pooling: PoolingConfig,
        written: Mapping[str, Any],
        folder: Path,
        names: Names,
        settings: ModelSettings,
    ) -> "DeclaredModel":
        """`written` is config.json. Raises ValueError."""
        bfloat16 = (written.get("dtype") or written.get("torch_dtype")) == "bfloat16"
        if kind := pooling.encoder:
            if written.get("quantization_config"):
                raise ValueError("it is quantized, and encoders are only served unquantized")
            return cls(pooling, msgspec.convert(written, ENCODERS[kind], strict=False), bfloat16)
        name = _TASK_SUFFIX.sub("ForCausalLM", pooling.architecture)
        if name not in FAMILIES:
            raise ValueError(
                f"its architecture is {pooling.architecture or 'not named'}, and pooling needs a "
                f"decoder of a native family or one of the encoders {', '.join(ENCODERS)}"
            )
        if sees_both_ways(written):
            raise ValueError("it is a decoder whose attention sees both ways")
        if pooling.label_tokens and (
            written.get("final_logit_softcapping") or written.get("logits_scaling", 1) != 1
        ):
            raise ValueError("it caps or scales its logits, and so cannot rerank by them")
        native = replace(settings, model_impl="native")
        config = ModelConfig.parse({**written, "architectures": [name]}, folder, names, native)
        return cls(pooling, config, bfloat16)

    def build(
        self, settings: ModelSettings, opener: Opener, target: Target, label_ids: list[int]
    ) -> PoolingModel:
        """`label_ids` are those of `pooling.label_tokens`. Raises StartupError."""
        with opener("") as stored:
            if isinstance(self.config, EncoderFamily):
                model = self._encoder(self.config, settings, stored, target)
            else:
                model = self._decoder(self.config, settings, stored, target, label_ids)
        head, size = model.head, model.vector_size
        for layer in self.pooling.layers:
            if isinstance(layer, Dense):
                with opener(layer.path) as stored:
                    head.append(_sentence_dense(layer, size, stored, target))
                size = layer.out_features
            else:
                head.append(functional.normalize)
        return model._replace(vector_size=size)

    def _encoder(
        self, family: EncoderFamily, settings: ModelSettings, stored: Listing, target: Target
    ) -> PoolingModel:
        pooling, labels = self.pooling, len(self.pooling.labels)
        if target.half_precision and family.hidden_size // family.num_attention_heads % 8:
            raise StartupError("A GPU needs heads whose size 8 divides; pass --device cpu.")
        if (wanted := settings.context_length or 0) > family.max_length:
            raise StartupError(
                f"--context-length is {wanted:,} but the model's positions end at "
                f"{family.max_length:,}; lower it."
            )
        length = wanted or min(pooling.max_length or family.max_length, family.max_length)
        # float16 keeps three more bits of each number than bfloat16 does.
        half = "bfloat16" if self.bfloat16 else "float16"
        usual = half if target.half_precision else "float32"
        dtype = _DTYPES[usual if settings.dtype == "auto" else settings.dtype]
        stored.tensors = {_encoder_name(name): each for name, each in stored.tensors.items()}
        with _filled(Source(stored, None, converts=False), dtype, target) as weights:
            network = EncoderModel(family.build(weights, length), family, dtype, length)
            head, size = [], family.hidden_size * max(len(pooling.modes), 1)
            if pooling.classifier:
                of_tokens = pooling.architecture.endswith("ForTokenClassification")
                head, size = family.classifier(weights, labels, of_tokens=of_tokens), labels
        return PoolingModel(network, head, size, weights.parameters.nbytes)

    def _decoder(
        self,
        config: ModelConfig,
        settings: ModelSettings,
        stored: Listing,
        target: Target,
        label_ids: list[int],
    ) -> PoolingModel:
        family, pooling = config.family, self.pooling
        assert isinstance(family, Family)
        _rename_decoder(stored, f"{family.embedding_name}.weight")
        length = min(pooling.max_length or 2**31, family.default_length())
        settings = replace(settings, context_length=settings.context_length or length)
        dtype = config.dtype(settings, half_precision=target.half_precision)
        with _filled(config.source(stored, settings), dtype, target, family.ignores) as weights:
            tied = msgspec.structs.replace(family, tie_word_embeddings=True)
            network = allocate_model(tied, settings, weights, target.group).model
            head = self._decoder_head(family, weights, label_ids)
        size = len(pooling.labels) if head else family.hidden_size * max(len(pooling.modes), 1)
        return PoolingModel(network, head, size, weights.parameters.nbytes)

    def _decoder_head(self, family: Family, weights: Allocator, ids: list[int]) -> list[Stage]:
        size, labels = family.hidden_size, len(self.pooling.labels)
        if ids:
            own = weights.stores(f"{_LABEL_HEAD}.weight")
            name = _LABEL_HEAD if own else "lm_head"
            name = family.embedding_name if family.tie_word_embeddings and not own else name
            shape = family.vocab_size, size
            parts = [Part(f"{name}.weight", shape, range(each, each + 1)) for each in ids]
            logits = partial(functional.linear, weight=weights.tensor(parts, torch.float32))
            return [logits] if len(ids) == labels else [logits, torch.diff]
        if not self.pooling.classifier:
            return []
        if self.pooling.architecture.endswith("ForRewardModel"):
            inner = dense(weights, "score.0", size, size)
            return [inner, functional.relu, dense(weights, "score.2", labels, size)]
        return [dense(weights, "score", labels, size, bias=weights.stores("score.bias"))]


@contextmanager
def _filled(
    source: Source,
    dtype: torch.dtype,
    target: Target,
    ignores: Callable[[str], bool] = lambda _: False,
) -> Iterator[Allocator]:
    """What the block allocates is filled at its end."""

    def unused(name: str) -> bool:
        return ignores(name) or _UNUSED.match(name) is not None

    weights = Allocator(source, target.kernels, dtype, target.device, unused)
    yield weights
    if target.device.type == "meta":
        weights.parameters.used(source, source.stored.tensors)
    else:
        weights.parameters.fill(source, show_progress=target.group.rank == 0)


def _encoder_name(name: str) -> str:
    name = _ENCODER_PREFIX.sub("", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _rename_decoder(stored: Listing, embedding: str) -> None:
    """A checkpoint without a head also lacks the prefix. One with a head must not load it."""
    tensors = stored.tensors
    if not any(name.startswith("model.") for name in tensors):
        tensors = {f"model.{name}": each for name, each in tensors.items()}
    if embedding in tensors:
        tensors = {re.sub(r"^lm_head", _LABEL_HEAD, name): each for name, each in tensors.items()}
    stored.tensors = tensors


def _sentence_dense(layer: Dense, inputs: int, stored: Listing, target: Target) -> Stage:
    name, outputs = layer.activation_function.rpartition(".")[2], layer.out_features
    if name not in ACTIVATIONS:
        raise StartupError(f"{layer.path} needs {name}, and not one of {', '.join(ACTIVATIONS)}.")
    if layer.in_features != inputs:
        raise StartupError(f"{layer.path} takes {layer.in_features} numbers, but gets {inputs}.")
    with _filled(Source(stored, None, converts=False), torch.float32, target) as weights:
        product = dense(weights, "linear", outputs, inputs, bias=layer.bias)
        skip = ACTIVATIONS["Identity"]
        if layer.use_residual and inputs != outputs:
            skip = dense(weights, "residual", outputs, inputs, bias=False)

    def apply(x: Tensor) -> Tensor:
        out = ACTIVATIONS[name](product(x))
        return out + skip(x) if layer.use_residual else out

    return apply
