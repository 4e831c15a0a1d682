"""Pipeline parallelism: the layers that each stage holds, and the ring that joins the stages.

A step's stream passes from stage to stage, and from the last back to the first. That one has both
ends of the model, so tokens are sampled where they are embedded, and beside the scheduler.
"""

from collections.abc import Callable
from dataclasses import dataclass

from trunkline.shared.child import StartupError
from trunkline.workers.parallel.group import Group


@dataclass(frozen=True)
class Stage:
    index: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        return self.index == 0

    def layers(self, depth: int, may_begin: Callable[[int], bool]) -> range:
        """As even a share as `may_begin` allows. The first stage has the head, so it gets least."""
        free = [layer for layer in range(1, depth) if may_begin(layer)]
        if len(free) < self.count - 1:
            why = "" if len(free) == depth - 1 else ", as some read what earlier ones computed"
            raise StartupError(
                f"--pp-size is {self.count}, but the model's {depth} layers make at most "
                f"{len(free) + 1} stage(s){why}; lower it."
            )
        edges = [0]
        for left in range(self.count, 1, -1):
            even = edges[-1] + (depth - edges[-1]) // left
            edges.append(min(free[: len(free) - left + 2], key=lambda layer: abs(layer - even)))
            free = [layer for layer in free if layer > edges[-1]]
        return range(*[*edges, depth][self.index : self.index + 2])


SOLE_STAGE = Stage()


@dataclass(frozen=True)
class Pipeline:
    """One rank's place in it."""

    stage: Stage
    worker: Group  # all ranks
    peers: Group  # those of its stage, which divide the same layers
    before: Group  # a pair: it and its counterpart in the stage before
    after: Group

    @classmethod
    def join(cls, worker: Group, stages: int) -> "Pipeline":
        """Call on every rank."""
        if stages == 1:
            return cls(SOLE_STAGE, worker, worker, Group.single(), Group.single())
        width = worker.size // stages
        ranks = [range(stage * width, (stage + 1) * width) for stage in range(stages)]
        # Two stages need two pairs as well: on one, NCCL would queue each send behind the other's.
        edges = [
            worker.split([sorted(pair) for pair in zip(own, following, strict=True)])
            for own, following in zip(ranks, [*ranks[1:], ranks[0]], strict=True)
        ]
        index, peers = worker.rank // width, worker.split(ranks)
        return cls(Stage(index, stages), worker.on_host(), peers, edges[index - 1], edges[index])
