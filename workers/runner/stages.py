"""Runs one stage's part of each step, and passes the stream on."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed import Work

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.device.transfer import upload
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.parallel.stages import Pipeline, Stage
from trunkline.workers.runner.interface import Network, Runner
from trunkline.workers.scheduler.plan import Ints, Plan


class StageNetwork:
    """A stage's layers. Past the first stage they go on from `arrived`, which graphs may read."""

    def __init__(
        self, model: Network, stage: Stage, step_tokens: int, device: torch.device
    ) -> None:
        self.hidden_size, self.dtype = model.hidden_size, model.dtype
        self.attention_layers = model.attention_layers
        self.recurrent_layers = model.recurrent_layers
        # What the stage before gave. For the first stage, that is the last one's hidden states.
        self.arrived = torch.zeros(step_tokens, model.hidden_size, dtype=model.dtype, device=device)
        self._model = model
        self._first = stage.first

    def forward(self, batch: ForwardBatch) -> Tensor:
        if not self._first:
            batch = replace(batch, embeddings=self.arrived[: len(batch.tokens)])
        return self._model.forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)


class StageRunner:
    """Each rank takes rank 0's calls in order, and waits only for the stage before it.

    So a later stage may be some steps behind, but its cache and features see what a single rank's
    would. No more steps than there are stages may be launched and not yet collected.
    """

    def __init__(
        self, runner: Runner, network: StageNetwork, pipeline: Pipeline, rpc: RankRPC
    ) -> None:
        self.last_tokens = runner.last_tokens
        self.hidden = network.arrived  # of the step last collected
        self._runner = runner
        self._network = network
        self._pipeline = pipeline
        self._first = pipeline.stage.first
        self._sends: deque[Work] = deque()
        self._forward = rpc.on_every_rank(Plan, self._on_forward)
        self._collect = rpc.on_every_rank(int, self._on_collect)
        self._logits = rpc.on_every_rank(Ints, self._on_logits)
        self._connect()

    def forward(self, plan: Plan) -> None:
        self._forward(plan)

    def collect(self, plan: Plan) -> None:
        """Fetch the oldest step's hidden states from the last stage, for `logits` to read."""
        self._collect(len(plan.tokens))

    def logits(self, tokens: Ints) -> Tensor:
        logits = self._logits(tokens)
        assert logits is not None
        return logits

    def _connect(self) -> None:
        """One token goes round, since NCCL's first send keeps the host waiting for the receiver."""
        pipeline, token = self._pipeline, self.hidden[:1]
        pipeline.worker.minimum(0)  # until every stage has compiled
        if not self._first:
            pipeline.before.take(token)
        pipeline.after.give(token).wait()
        if self._first:
            pipeline.before.take(token)

    def _on_forward(self, plan: Plan) -> None:
        pipeline, count = self._pipeline, len(plan.tokens)
        if self._first:
            pipeline.peers.broadcast(self.last_tokens)
        else:
            pipeline.before.take(self.hidden[:count])
        self._runner.forward(plan)
        if len(self._sends) == pipeline.stage.count:
            self._sends.popleft().wait()  # its step has been collected
        self._sends.append(pipeline.after.give(self._runner.hidden[:count]))

    def _on_collect(self, tokens: int) -> None:
        if self._first:
            self._pipeline.before.take(self.hidden[:tokens])

    def _on_logits(self, tokens: Ints) -> Tensor | None:
        if not self._first:
            return None
        return self._network.logits(self.hidden.index_select(0, upload(tokens, self.hidden.device)))
