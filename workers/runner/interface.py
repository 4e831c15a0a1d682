"""What the engine asks of the device that runs the model."""

from typing import Protocol

from torch import Tensor

from workers.scheduler.plan import Ints, Plan


class Runner(Protocol):
    """No call waits for the device."""

    last_tokens: Tensor  # int32 [rows] the sampler writes here, and LAST_SAMPLED reads here

    def forward(self, plan: Plan) -> None: ...

    def logits(self, tokens: Ints) -> Tensor:
        """[len(tokens), vocab] at these increasing indices into the last step's tokens."""
