"""The pre-norm decoder that the families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from workers.attention.interface import Attend
from workers.layers.parts import Attention, Norm, Vocabulary


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]


class Model:
    """`forward` and `logits` never wait for the device, so CUDA graphs can capture them."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        blocks: Sequence[Block],
        final_norm: Norm,
        context_length: int,
        embedding_scale: float,
        logit_scale: float,
    ) -> None:
        self.vocab_size = vocabulary.size
        self.hidden_size = vocabulary.embedding.shape[1]
        self.dtype = vocabulary.embedding.dtype
        self.context_length = context_length
        self.attention_layers = [block.attention.layer for block in blocks]
        self._vocabulary = vocabulary
        self._blocks = blocks
        self._final_norm = final_norm
        self._embedding_scale = embedding_scale
        self._logit_scale = logit_scale

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        x = self._vocabulary.embed(tokens)
        if self._embedding_scale != 1:
            x *= self._embedding_scale
        residual = None
        for block in self._blocks:
            x, residual = block.attention_norm(x, residual)
            x = block.attention(x, attend)
            x, residual = block.mlp_norm(x, residual)
            x = block.mlp(x)
        return self._final_norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[samples, hidden] -> [samples, vocabulary], whole on every rank."""
        if self._logit_scale != 1:
            hidden = hidden * self._logit_scale  # far smaller than the logits
        return self._vocabulary.logits(hidden)
