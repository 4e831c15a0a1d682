"""Logprobs from whole numbers, whose sums have no order and whose ranks have no ties."""

import torch
from torch import Tensor

from trunkline.workers.sampling.logprobs import Scoring

_RANKED_AT_ONCE = 64  # samples; their keys take several times their logits' memory


class InvariantScoring(Scoring):
    def log_softmax(self, logits: Tensor) -> Tensor:
        scores = logits.float() - logits.amax(1, keepdim=True)
        unit = _unit(scores)
        total = scores.exp().mul_(unit).long().sum(1, keepdim=True)
        return scores.sub_(total.double().div_(unit).log_().float())

    def top(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Of equals, the lower id comes first."""
        if not count:
            return super().top(logprobs, 0)
        tokens, found = torch.arange(logprobs.shape[1], device=logprobs.device), []
        for block in logprobs.split(_RANKED_AT_ONCE):
            # The bits of positive floats are in the order of their values.
            keys = block.abs().view(torch.int32).long().mul_(2**32).add_(tokens)
            found.append(keys.topk(count, largest=False).indices)
        ids = torch.cat(found)
        return logprobs.gather(1, ids), ids

    def cumulate(self, weights: Tensor) -> Tensor:
        return weights.mul(_unit(weights)).long().cumsum(1).double()


def _unit(weights: Tensor) -> float:
    """What a weight of 1 counts, so that a row of such still sums within 63 bits."""
    return float(1 << 62 - weights.shape[1].bit_length())
