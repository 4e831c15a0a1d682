"""Samples drafts: straight from a network's logits into their cells, with no mask or penalty."""

from typing import Protocol

from trunkline.workers.runner.interface import Runner
from trunkline.workers.sampling.sample import SampleFunction, SampleParams
from trunkline.workers.scheduler.plan import Ints


class Guess(Protocol):
    def __call__(self, tokens: Ints, params: SampleParams) -> None:
        """After these increasing indices into the tokens of its runner's last pass."""


class EagerGuess:
    def __init__(self, runner: Runner, sample: SampleFunction) -> None:
        self._runner = runner
        self._sample = sample

    def __call__(self, tokens: Ints, params: SampleParams) -> None:
        self._sample(self._runner.logits(tokens), params, None, self._runner.last_tokens)
