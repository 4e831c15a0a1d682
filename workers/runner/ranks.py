"""A runner whose every call is repeated by the worker's other ranks."""

from torch import Tensor

from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.runner.interface import Runner
from trunkline.workers.scheduler.plan import Ints, Plan


class RankedRunner:
    """Only rank 0 samples, so it hands its tokens to the others before each pass."""

    def __init__(self, runner: Runner, group: Group, rpc: RankRPC) -> None:
        self._runner = runner
        self._group = group
        self.last_tokens = runner.last_tokens
        self._forward = rpc.on_every_rank(Plan, self._on_forward)
        self._logits = rpc.on_every_rank(Ints, runner.logits)

    @property
    def hidden(self) -> Tensor:
        return self._runner.hidden

    def forward(self, plan: Plan) -> None:
        self._forward(plan)

    def logits(self, tokens: Ints) -> Tensor:
        return self._logits(tokens)

    def _on_forward(self, plan: Plan) -> None:
        self._group.broadcast(self.last_tokens)
        self._runner.forward(plan)
