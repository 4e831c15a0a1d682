"""EAGLE and EAGLE-3: heads that are trained for a model, and stored in a checkpoint of their own.

The authors', SpecForge's and the speculators format differ in names. Their configs are silent on
biases and on what is left out, so the list of tensors settles those.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.layers.attention import Attention, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Norm
from trunkline.workers.layers.products import projection
from trunkline.workers.models.decoder import Block, Layer, MlpBlock, Model
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.predictor import Predictor, Projected, Transform, unchanged
from trunkline.workers.parallel.shares import vocabulary_share
from trunkline.workers.weights.checkpoint import Part
from trunkline.workers.weights.parameters import Parameter
from trunkline.workers.weights.source import Source


class Eagle(Family, kw_only=True):
    """Llama's layers without the first norm and the last. It reads the last hidden state."""

    rotates_part: ClassVar[bool] = True

    num_hidden_layers: Size = 1
    intermediate_size_mlp: Size | None = None  # Llama 4's name for a dense layer's
    target_hidden_size: Size | None = None
    draft_vocab_size: Size | None = None
    layer_types: list[str] | None = None
    sliding_window: Count | None = None

    def predictor(self, make: Factory, model: Model) -> Predictor:
        embed, logits = self._ends(make, model)
        first = _stored(make, "layers.0", ".self_attn.q_proj")
        norm = f"{first}.input_layernorm"
        join = Projected(
            self._fc(make, 2 * self.hidden_size),
            input_norm=self._norm(make, norm) if _has(make, norm) else unchanged,
        )
        attention = self._attention(make, first, 0)
        return Predictor(self.hidden_size, embed, join, attention, self._rest(make, first), logits)

    def ignores(self, tensor: str) -> bool:
        """What only training reads."""
        return tensor == "t2d" or tensor.startswith("verifier_") or super().ignores(tensor)

    def _ends(self, make: Factory, model: Model) -> tuple[Transform, Transform]:
        """Its embedding and its logits. What it does not store is the model's."""
        made_for = self.vocab_size, self.target_hidden_size or self.hidden_size
        if made_for != (model.vocab_size, model.hidden_size):
            raise StartupError(
                f"The head is for a model of {made_for[0]:,} tokens and hidden size "
                f"{made_for[1]:,}, but the served one has {model.vocab_size:,} and "
                f"{model.hidden_size:,}; choose a head that was trained for it."
            )
        weights, ends, hidden = make.weights, model.vocabulary, self.hidden_size
        size, borrows = self.draft_vocab_size or self.vocab_size, hidden == model.hidden_size
        if _has(make, name := _stored(make, "embed_tokens")) or not borrows:
            table = Part(f"{name}.weight", (self.vocab_size, hidden), ends.share)
            ends = replace(ends, embedding=weights.tensor([table]))
        logits: Transform = model.logits
        if _has(make, "lm_head") or size != self.vocab_size or not borrows:
            own = vocabulary_share(size, make.group.rank, make.group.size)
            head = projection(weights, [Part("lm_head", (size, hidden), own)], bias=False)
            logits = replace(ends, size=size, head=head).logits
        if weights.stores("d2t") or size != self.vocab_size:
            weights.add(tokens := _DraftTokens(size, self.vocab_size, weights.device))
            logits = partial(tokens.spread, logits)
        return ends.embed, logits

    def _fc(self, make: Factory, inputs: int) -> Transform:
        name, hidden = _stored(make, "fc"), self.hidden_size
        bias = make.weights.stores(f"{name}.bias")
        return make.linear([Part(name, (hidden, inputs), range(hidden))], bias)

    def _norm(self, make: Factory, name: str, size: int | None = None) -> Transform:
        weight = make.norm_weight(name, size or self.hidden_size)
        return Norm(make.weights.kernels, weight, self.rms_norm_eps).apply

    def _attention(
        self, make: Factory, layer: str, index: int, inputs: int | None = None
    ) -> Attention:
        name = f"{layer}.self_attn"
        slides = (self.layer_types or [])[index : index + 1] == ["sliding_attention"]
        return self_attention(
            make,
            name,
            index,
            self.heads,
            rope=self.rope,
            inputs=inputs,
            window=self.sliding_window if slides else None,
            qkv_bias=make.weights.stores(f"{name}.q_proj.bias"),
            out_bias=make.weights.stores(f"{name}.o_proj.bias"),
            qk_norm=QkNorm(self.rms_norm_eps) if _has(make, f"{name}.q_norm") else None,
        )

    def _rest(self, make: Factory, first: str) -> list[Layer]:
        """All that follows the first layer's attention."""

        def mlp_block(name: str) -> MlpBlock:
            size = self.intermediate_size_mlp or self.intermediate_size
            bias = make.weights.stores(f"{name}.mlp.up_proj.bias")
            norm = make.norm(f"{name}.post_attention_layernorm", self.rms_norm_eps)
            return MlpBlock(norm, make.mlp(f"{name}.mlp", size, bias=bias))

        rest: list[Layer] = [mlp_block(first)]
        for index in range(1, self.num_hidden_layers):
            name = _stored(make, f"layers.{index}", ".self_attn.q_proj")
            norm, last = make.norm(f"{name}.input_layernorm", self.rms_norm_eps), mlp_block(name)
            rest.append(Block(norm, self._attention(make, name, index), last.norm, last.mlp))
        return rest


class Eagle3(Eagle, kw_only=True):
    """It reads several layers' states, and its attention takes the token beside them."""

    eagle_aux_hidden_state_layer_ids: list[Count] | None = None  # whose inputs it reads
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm of all those states
    fc_norm: bool = False  # a norm of each
    norm_output: bool = False  # whether it reads its own output after the last norm

    def predictor(self, make: Factory, model: Model) -> Predictor:
        embed, logits = self._ends(make, model)
        layers = self._hidden_layers(model) if self.use_aux_hidden_state else ()
        first = _stored(make, "layers.0", ".self_attn.q_proj")
        if not _has(make, f"{first}.self_attn.q_proj"):
            first = _stored(make, "midlayer", ".self_attn.q_proj")
        token_norm = self._norm(make, f"{first}.input_layernorm")
        norm = self._norm(make, _stored(make, "norm"))
        return Predictor(
            self.hidden_size,
            embed,
            partial(self._join, token_norm, self._norm(make, f"{first}.hidden_norm")),
            self._attention(make, first, 0, 2 * self.hidden_size),
            self._rest(make, first),
            logits if self.norm_output else lambda hidden: logits(norm(hidden)),
            final_norm=norm if self.norm_output else unchanged,
            hidden_layers=layers,
            read=self._reader(make, len(layers), model.hidden_size) if layers else unchanged,
        )

    def _join(
        self, token_norm: Transform, state_norm: Transform, embedded: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        normed = state_norm(states)
        stream = normed if self.norm_before_residual else states
        return torch.cat([token_norm(embedded), normed], dim=1), stream

    def _hidden_layers(self, model: Model) -> tuple[int, ...]:
        depth = model.depth
        layers = sorted(self.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3))
        if len({*layers} & {*range(depth)}) < len(layers):
            raise StartupError(
                f"The head reads the inputs of layers {layers}, which are not {len(layers)} of the "
                f"served model's {depth}; check its eagle_aux_hidden_state_layer_ids."
            )
        return tuple(layers)

    def _reader(self, make: Factory, count: int, width: int) -> "_Reader":
        norms = []
        if self.norm_before_fc:
            norms = [self._norm(make, _stored(make, "input_norm"), count * width)]
        elif self.fc_norm:
            norms = [self._norm(make, _stored(make, f"fc_norm.{n}"), width) for n in range(count)]
        return _Reader(norms, self._fc(make, count * width))


def parse_head(written: Mapping[str, Any], *, eagle3: bool) -> Eagle:
    """`eagle3` is whether it is known to be one; most configs say so too. Raises ValueError."""
    header = msgspec.convert(written, _Header)
    if (kind := header.speculators_model_type) not in (None, "eagle3"):
        raise ValueError(f"of the speculators format only eagle3 is read, and this is {kind}")
    fields = {**header.transformer_layer_config, **written}
    nested = header.eagle_config or _EagleConfig()
    if nested.eagle_aux_hidden_state_layer_ids and not fields.get(_LAYER_IDS):
        fields[_LAYER_IDS] = [each + 1 for each in nested.eagle_aux_hidden_state_layer_ids]
    fields = {**(written.get("eagle_config") or {}), **fields}
    named = any("eagle3" in name.lower() for name in header.architectures or ())
    family = Eagle3 if eagle3 or kind or named or fields.get("draft_vocab_size") else Eagle
    head = msgspec.convert(fields, family, strict=False)
    _ = head.rope  # which checks the scaling
    return head


_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class _EagleConfig(msgspec.Struct):
    """SpecForge's and ModelOpt's. These name the layers whose *outputs* are read."""

    eagle_aux_hidden_state_layer_ids: list[Count] | None = None


class _Header(msgspec.Struct):
    architectures: list[str] | None = None
    speculators_model_type: str | None = None
    transformer_layer_config: dict[str, Any] = {}
    eagle_config: _EagleConfig | None = None


@dataclass(frozen=True)
class _Reader:
    """[tokens, some layers' states] -> [tokens, hidden]"""

    norms: list[Transform]  # of equal parts of the input
    fc: Transform

    def __call__(self, x: Tensor) -> Tensor:
        if self.norms:
            parts = zip(self.norms, x.chunk(len(self.norms), dim=1), strict=True)
            x = torch.cat([norm(part.contiguous()) for norm, part in parts], dim=1)
        return self.fc(x)


class _DraftTokens(Parameter):
    """The model's id for each token of a reduced vocabulary. `d2t` holds the differences."""

    def __init__(self, size: int, vocab_size: int, device: torch.device) -> None:
        self._ids = torch.arange(size, device=device)
        self._vocab_size = vocab_size
        super().__init__([Part("d2t", (size,), range(size))], self._ids.nbytes)

    def check(self, source: Source, names: Container[str]) -> None:
        source.stored.check("d2t", ("I64", "I32"), self.parts[0].shape)

    def fill(self, source: Source, names: Container[str]) -> None:
        torch.arange(len(self._ids), out=self._ids)
        if source.stored.readable:  # and not random
            self._ids += source.stored.read_stored("d2t")
        if self._ids.min() < 0 or self._ids.max() >= self._vocab_size:
            raise StartupError(f"d2t names tokens beyond the model's {self._vocab_size:,}.")

    def spread(self, head: Transform, hidden: Tensor) -> Tensor:
        """Logits by the model's ids, on which sampling's noise depends."""
        own = head(hidden)
        logits = own.new_full((len(own), self._vocab_size), -float("inf"))
        return logits.index_copy_(1, self._ids, own)


def _has(make: Factory, layer: str) -> bool:
    return make.weights.stores(f"{layer}.weight")


def _stored(make: Factory, name: str, within: str = "") -> str:
    """A layer's name, after `model.` if the checkpoint has it there."""
    return f"model.{name}" if _has(make, f"model.{name}{within}") else name
