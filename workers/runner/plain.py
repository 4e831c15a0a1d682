"""Runs a step on torch's own operators: the CPU's runner, and the reference for the GPU's."""

import numpy as np
import torch
from torch import Tensor

from workers.attention.plain import PlainAttention
from workers.models.loader import Model
from workers.scheduler.plan import LAST_SAMPLED, Ints, Plan
from workers.scheduler.rows import pages_for
from workers.scheduler.scheduler import Limits


class PlainRunner:
    def __init__(self, model: Model, limits: Limits, device: torch.device) -> None:
        self._model = model
        self._attention = PlainAttention(model.attention_layers, limits.pages, model.dtype, device)
        self._page_table = np.zeros((limits.rows, pages_for(limits.context_length)), np.int32)
        self._hidden = torch.empty(0)
        self.last_tokens = torch.zeros(limits.rows, dtype=torch.int32, device=device)

    def forward(self, plan: Plan) -> None:
        rows, indices, pages = plan.page_edits
        self._page_table[rows, indices] = pages
        self._attention.prepare(plan, self._page_table)
        sampled = self.last_tokens.cpu().numpy()[plan.rows].repeat(plan.counts)
        tokens = np.where(plan.tokens == LAST_SAMPLED, sampled, plan.tokens)
        ids = torch.from_numpy(tokens).to(self.last_tokens.device)
        self._hidden = self._model.forward(ids, self._attention)

    def logits(self, tokens: Ints) -> Tensor:
        return self._model.logits(self._hidden[torch.from_numpy(tokens)])
