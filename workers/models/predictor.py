"""DeepSeek-V3's multi-token prediction: one more layer, which looks one token further ahead."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.layers.parts import Norm, VocabLayers
from trunkline.workers.models.decoder import Layer


@dataclass(frozen=True)
class Predictor:
    vocabulary: VocabLayers  # the model's own
    token_norm: Norm
    state_norm: Norm
    join: Callable[[Tensor], Tensor]
    layer: Layer
    final_norm: Norm

    def forward(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        """From hidden states and the tokens that came of them, the states after those tokens."""
        embedded = self.token_norm.apply(self.vocabulary.embed(batch.tokens))
        x = self.join(torch.cat([embedded, self.state_norm.apply(states)], dim=1))
        x, residual = self.layer(x, None, batch)
        return self.final_norm.apply(x + residual)
