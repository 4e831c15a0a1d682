"""Log-probabilities under the model's own distribution, before any processor or mask."""

import torch
from torch import Tensor

from trunkline.protocol.sampling import LOGPROB_FLOOR, Logprob
from trunkline.workers.device.transfer import Download


class PendingLogprobs:
    """Those of `tokens` [n] under `logits` [n, vocab], each with `widths[i]` alternatives."""

    def __init__(self, logits: Tensor, tokens: Tensor, widths: list[int]) -> None:
        self._widths = widths
        logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
        top_values, top_ids = logprobs.topk(min(max(widths), logits.shape[1]))
        values = torch.cat([logprobs.gather(1, tokens.long()[:, None]), top_values], dim=1)
        self._download = Download(
            values.nan_to_num(LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR), top_ids
        )

    def wait(self) -> list[Logprob]:
        values, top_ids = (array.tolist() for array in self._download.wait())
        return [
            Logprob(row[0], ids[:width], row[1 : 1 + width])
            for row, ids, width in zip(values, top_ids, self._widths, strict=True)
        ]
