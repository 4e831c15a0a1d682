"""Runs a network whose experts are spread over several attention groups, in step with them."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from trunkline.workers.parallel.group import Spread
from trunkline.workers.parallel.lockstep import Pass
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Runner, Switch
from trunkline.workers.scheduler.plan import Ints, Plan

_NONE = np.empty(0, np.int32)
EMPTY = Plan(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE)


class LockstepRunner:
    """In place of a `RankedRunner`. Make the model's first, and then its prediction layer's."""

    def __init__(
        self, runner: Runner, spread: Spread, rpc: RankRPC, switch: Switch, feed: ImageFeed
    ) -> None:
        self._runner = runner
        self._spread = spread
        self._group = rpc.group
        self._switch = switch
        self._feed = feed
        self.last_tokens = runner.last_tokens
        self._forward = rpc.on_every_rank(Plan, self._on_forward)
        self._logits = rpc.on_every_rank(Ints, runner.logits)
        if lockstep := spread.lockstep:
            self._network = len(lockstep.run_empty)
            lockstep.run_empty.append(lambda agreed: self._run(EMPTY, agreed))

    @property
    def hidden(self) -> Tensor:
        return self._runner.hidden

    def forward(self, plan: Plan) -> None:
        assert self._spread.lockstep
        # All groups have the graphs of the switch's first position in common.
        eager = self._feed.images is not None or self._switch.on != self._switch.positions[0]
        self._run(plan, self._spread.lockstep.agree(Pass(self._network, len(plan.tokens), eager)))

    def logits(self, tokens: Ints) -> Tensor:
        return self._logits(tokens)

    def _run(self, plan: Plan, agreed: Pass) -> None:
        self._forward(replace(plan, agreed_tokens=agreed.tokens, eager=agreed.eager))

    def _on_forward(self, plan: Plan) -> None:
        self._spread.tokens, position = plan.agreed_tokens, self._switch.on
        if len(plan.tokens):
            self._group.broadcast(self.last_tokens)
        else:
            self._switch.on = self._switch.positions[0]
        self._runner.forward(plan)
        self._switch.on = position
