"""Log-probabilities of a prompt's own tokens, gathered as its chunks pass through the model."""

import numpy as np
from torch import Tensor

from trunkline.protocol.sampling import Logprob, Sampling
from trunkline.workers.device.transfer import upload
from trunkline.workers.runner.interface import LOGITS_BLOCK, Runner
from trunkline.workers.sampling.logprobs import PendingLogprobs, Scoring
from trunkline.workers.scheduler.plan import Plan
from trunkline.workers.scheduler.request import NO_ROW, Request


class PromptScorer:
    def __init__(self, runner: Runner, scoring: Scoring) -> None:
        self._scoring = scoring
        self._runner = runner
        self._scores: dict[Request, list[PendingLogprobs]] = {}

    def admit(self, request: Request) -> None:
        """Begin, or after a preemption begin again."""
        if not request.reuses_cache:
            self._scores[request] = []

    def drop(self, request: Request) -> None:
        self._scores.pop(request, None)

    def score(self, plan: Plan) -> None:
        """Call after the plan's forward pass."""
        for request, scores in self._scores.items():
            if request.row == NO_ROW or request.row not in plan.rows:
                continue
            span = int(np.flatnonzero(plan.rows == request.row)[0])
            start, offset = int(plan.starts[span]), int(plan.counts[:span].sum())
            end = min(start + int(plan.counts[span]), request.job.prompt_length - 1)
            for first in range(start, end, LOGITS_BLOCK):
                positions = np.arange(first, min(first + LOGITS_BLOCK, end), dtype=np.int32)
                logits = self._runner.logits(positions + (offset - start))
                targets = upload(request.tokens[positions + 1], logits.device)
                scores.append(_score(self._scoring, logits, targets, request.job.sampling))

    def take(self, rows: np.ndarray) -> list[tuple[Request, list[Logprob]]]:
        """The whole scores of those requests whose first token has come, in one of `rows`."""
        done = [request for request in self._scores if request.row in rows]
        for request in done:
            request.reuses_cache = True
        return [
            (request, [score for block in self._scores.pop(request) for score in block.wait()])
            for request in done
        ]


def _score(
    scoring: Scoring, logits: Tensor, targets: Tensor, sampling: Sampling
) -> PendingLogprobs:
    own, count = sampling.prompt_top_logprobs, len(targets)
    width = (sampling.logprobs or 0) if own is None else own
    scored = [np.frombuffer(sampling.scored_ids, np.int32)] * count
    return PendingLogprobs(scoring, logits, targets, [width] * count, scored, ranks=own is not None)
