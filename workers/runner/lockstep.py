"""Runs a network whose experts are spread over several attention groups, in step with them."""

from dataclasses import replace

import numpy as np

from trunkline.workers.parallel.group import Spread
from trunkline.workers.parallel.lockstep import Pass
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Runner, Switch
from trunkline.workers.runner.ranks import RankedRunner
from trunkline.workers.scheduler.plan import Plan

_NONE = np.empty(0, np.int32)
EMPTY = Plan(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE)


class LockstepRunner(RankedRunner):
    """Make the model's first, and then its prediction layer's."""

    def __init__(
        self, runner: Runner, spread: Spread, rpc: RankRPC, switch: Switch, feed: ImageFeed
    ) -> None:
        super().__init__(runner, rpc.group, rpc)
        self._spread = spread
        self._switch = switch
        self._feed = feed
        if lockstep := spread.lockstep:
            self._network = len(lockstep.run_empty)
            lockstep.run_empty.append(lambda agreed: self._run(EMPTY, agreed))

    def forward(self, plan: Plan) -> None:
        assert self._spread.lockstep
        # All groups have the graphs of the switch's first position in common.
        eager = self._feed.images is not None or self._switch.on != self._switch.positions[0]
        self._run(plan, self._spread.lockstep.agree(Pass(self._network, len(plan.tokens), eager)))

    def _run(self, plan: Plan, agreed: Pass) -> None:
        self._forward(replace(plan, agreed_tokens=agreed.tokens, eager=agreed.eager))

    def _on_forward(self, plan: Plan) -> None:
        self._spread.tokens = plan.agreed_tokens
        if len(plan.tokens):
            super()._on_forward(plan)
            return
        position, self._switch.on = self._switch.on, self._switch.positions[0]
        self._runner.forward(plan)
        self._switch.on = position
