"""What a model family is: the fields of its config.json, and how they make a model.

transformers takes seconds to import, so configs are read here. Tests hold them against it.
"""

import math
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from trunkline.shared.child import StartupError
from trunkline.workers.layers.attention import Heads
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Norm, VocabLayers
from trunkline.workers.layers.rope import AnyRope, Positive, Rope
from trunkline.workers.models.decoder import Block, Layer, Mixer, Mlp, Model
from trunkline.workers.models.predictor import Predictor
from trunkline.workers.weights.checkpoint import TOWERS

Size = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
LayerTypes: TypeAlias = list[Literal["full_attention", "sliding_attention"]]


class SpelledFloat(Struct):
    """How transformers 5 writes an infinity."""

    value: float = msgspec.field(name="__float__")


StepLimits: TypeAlias = tuple[float, float | SpelledFloat]


def step_limits(written: StepLimits | None) -> tuple[float, float]:
    """Mamba's `time_step_limit`."""
    low, high = written or (0.0, math.inf)
    high = high.value if isinstance(high, SpelledFloat) else high
    return low, high if high < 1e38 else math.inf  # some write 1e308, which is no float32


class Family(Struct, kw_only=True):
    """A subclass gives its own fields and defaults, and says how its attention differs."""

    rotates_part: ClassVar[bool] = False  # whether its RoPE follows `partial_rotary_factor`
    embedding_name: ClassVar[str] = "model.embed_tokens"
    final_norm_name: ClassVar[str] = "model.norm"

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: float | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its name before transformers 5

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.heads.kv:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.heads.size % 2 or not self.heads.size:
            raise ValueError(f"head_dim must be even, not {self.heads.size}")

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        size = self.head_dim or self.hidden_size // query
        return Heads(query, self.num_key_value_heads or query, size)

    @property
    def rope(self) -> Rope:
        return self.rope_of(self.rope_scaling or self.rope_parameters or {}, self.heads.size)

    def rope_of(self, written: dict[str, Any], head_dim: int) -> Rope:
        given = {key: value for key, value in written.items() if value is not None}
        if any(isinstance(value, dict) for value in given.values()):
            raise ValueError("rope_parameters that differ by layer type are not supported")
        share = float(given.get("partial_rotary_factor", self.partial_rotary_factor) or 1)
        if given.get("rope_type") == "proportional":  # which reads the share itself
            given["partial_rotary_factor"], share = share, 1
        if share != 1 and not self.rotates_part:
            raise ValueError("a partial_rotary_factor other than 1 is not supported in this family")
        rotated = int(head_dim * share)
        if rotated % 2 or not 0 < rotated <= head_dim:
            raise ValueError(f"partial_rotary_factor must leave whole pairs, not {rotated} values")
        length = self.max_position_embeddings
        original = self.original_max_position_embeddings or given.get(
            "original_max_position_embeddings", length
        )
        defaults = {"rope_type": given.get("type", "default"), "rope_theta": self.rope_theta}
        sizes = {
            "head_dim": rotated,
            "max_position_embeddings": length,
            "original_max_position_embeddings": original,
        }
        rope: Rope = msgspec.convert(defaults | given | sizes, AnyRope, strict=False)
        return rope

    def default_length(self) -> int:
        return self.rope.default_length()

    def attention(self, make: Factory, index: int) -> Mixer:
        raise NotImplementedError

    def mlp(self, make: Factory, index: int) -> Mlp:
        return make.mlp(f"model.layers.{index}.mlp", self.intermediate_size)

    def norm(self, make: Factory, name: str, eps: float) -> Norm:
        return make.norm(name, eps)

    def layer(self, make: Factory, index: int, eps: float) -> Layer:
        return Block(
            self.norm(make, f"model.layers.{index}.input_layernorm", eps),
            self.attention(make, index),
            self.norm(make, f"model.layers.{index}.post_attention_layernorm", eps),
            self.mlp(make, index),
        )

    def may_begin_stage(self, index: int) -> bool:
        """Whether the layers from this one on need nothing of earlier ones but the stream."""
        return True

    def ignores(self, tensor: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it."""
        # RoPE's frequencies follow from the config.
        return tensor.endswith(".inv_freq") or TOWERS.match(tensor) is not None

    def vocabulary(self, make: Factory) -> VocabLayers:
        names = self.embedding_name, "lm_head"
        return make.vocabulary(*names, self.vocab_size, self.tie_word_embeddings)

    def build(self, make: Factory) -> Model:
        return self.decoder(make, self.rms_norm_eps)

    def decoder(
        self,
        make: Factory,
        eps: float,
        embedding_scale: float = 1,
        stream_scale: float = 1,
        logit_scale: float = 1,
    ) -> Model:
        vocabulary, depth = self.vocabulary(make.at(0)), self.num_hidden_layers
        layers = [self.layer(make.at(index), index, eps) for index in range(depth)]
        final_norm = self.norm(make.at(depth - 1), self.final_norm_name, eps)
        scales = embedding_scale, stream_scale, logit_scale
        return Model(vocabulary, layers, final_norm, make.positions, *scales, make.layers)

    def predictor(self, make: Factory, model: Model) -> Predictor:
        raise StartupError("Those of DeepSeek-V3, GLM, Qwen3.5, Qwen3-Next and Nemotron are read.")

    def check_per_layer(self, field: str, values: list[Any] | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            raise ValueError(f"{field} lists {len(values)} of {self.num_hidden_layers} layers")
