"""Updates and sleeps of an engine in this process."""

import threading

import torch

from tests.harness.engine import generate, job
from trunkline.protocol.rollouts import Broadcast, Check, TensorInfo
from trunkline.workers.features.rollouts.tasks import Fill
from trunkline.workers.weights.checkpoint import DTYPES

STORED_AS = {dtype: name for name, dtype in DTYPES.items()}


def run(engine, task):
    """Its outcome."""
    done = threading.Event()
    engine.rollouts.start(task, done.set)
    done.wait()
    return engine.rollouts.poll()


def described(tensors):
    return tuple(TensorInfo(name, STORED_AS[t.dtype], (*t.shape,)) for name, t in tensors.items())


class Sender:
    """Stands in for a trainer's group, whose trainer dies when it has sent these."""

    def __init__(self, tensors):
        self.left = list(tensors)

    def receive(self, dtype, shape):
        if not self.left:
            raise RuntimeError("Connection closed by peer")
        return self.left.pop(0).to(dtype).view(shape)

    def close(self):
        self.left.clear()


def send(engine, tensors, arriving=None):
    """The error, if there is one."""
    engine.rollouts.updater._trainers["group"] = Sender([*tensors.values()][:arriving])
    origin = Broadcast(described(tensors), "group")
    return run(engine, Check(origin)).error or run(engine, Fill(origin, "", False)).error


def scores(engine, length=40):
    """Of a prompt, which no cache serves."""
    [answer] = generate(engine, [job(range(3, 3 + length), 1, prompt_logprobs=True)])
    return torch.tensor([score.value for score in answer.prompt_logprobs])
