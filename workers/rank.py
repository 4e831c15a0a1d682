"""What a process has once its model is loaded."""

from dataclasses import dataclass

from workers.runner.interface import Runner
from workers.sampling.draw import Draw
from workers.scheduler.scheduler import Limits


@dataclass(frozen=True)
class Rank:
    """One process's share of the model, ready to run."""

    runner: Runner
    draw: Draw
    limits: Limits
    vocab_size: int
