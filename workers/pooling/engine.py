"""Takes jobs of texts, launches their steps, and sends each job's vectors once it has them all."""

import itertools
import time
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trunkline.protocol.wire import (
    GROUP_TOKENS,
    Finish,
    Finished,
    Job,
    Load,
    Output,
    Refusal,
    Refused,
    Texts,
)
from trunkline.workers.device.transfer import Download
from trunkline.workers.engine.outputs import Outputs
from trunkline.workers.features.interface import Feature
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request


@dataclass(slots=True, eq=False)
class TextGroup:
    request: Request
    texts: Texts
    lengths: list[int]
    unfinished: int  # texts
    vectors: NDArray[np.float32] | None = None  # once it has been in a step
    cached_tokens: int = 0


class Piece(NamedTuple):
    """Some rows of a step's vectors. Pieces lie end to end, and may be empty."""

    group: TextGroup
    first: int  # where they go among the group's
    rows: int
    finished: int  # texts


class Shape(NamedTuple):
    vocab_size: int
    context_length: int
    vector_size: int
    per_token: bool


class Steps(Protocol):
    """How a kind of model queues groups and runs them."""

    def add(self, group: TextGroup) -> bool:
        """False if the queue is full."""

    def remove(self, group: TextGroup) -> None:
        """It has finished, or is not wanted."""

    def launch(self) -> tuple[Tensor, list[Piece]] | None: ...

    def load(self) -> Load: ...

    def flush_cache(self) -> None: ...

    def audit(self) -> None: ...


class PoolingEngine:
    """With `overlap`, step N+1 is launched before step N's vectors are read."""

    features: tuple[Feature, ...] = ()

    def __init__(self, steps: Steps, shape: Shape, *, overlap: bool) -> None:
        self.shape = shape
        self.load, self.flush_cache, self.audit = steps.load, steps.flush_cache, steps.audit
        self._steps = steps
        self._overlap = overlap
        self._outputs = Outputs(rows=0)
        self._keys = itertools.count()
        self._groups: dict[tuple[str, int], TextGroup] = {}
        self._inflight: tuple[Download, list[Piece]] | None = None

    @property
    def runnable(self) -> bool:
        return bool(self._groups or self._inflight)

    @property
    def idle(self) -> bool:
        return not self.runnable

    def submit(self, gateway: str, number: int, job: Job) -> None:
        output = self._outputs.to(gateway)
        try:
            texts, tokens, lengths = _checked(job, self.shape)
        except ValueError as error:
            output.refused.append(Refused(number, Refusal.INVALID, str(error)))
            return
        request = Request(next(self._keys), gateway, number, job, tokens)
        if self._steps.add(group := TextGroup(request, texts, lengths, len(lengths))):
            self._groups[gateway, number] = group
            output.accepted.append(number)
        else:
            output.refused.append(Refused(number, Refusal.OVERLOADED, "The queue is full."))

    def abort(self, gateway: str, number: int) -> None:
        if group := self._groups.pop((gateway, number), None):
            group.unfinished = 0
            self._steps.remove(group)

    def abort_all(self, gateway: str) -> None:
        for number in [number for owner, number in self._groups if owner == gateway]:
            self.abort(gateway, number)
        self._outputs.forget(gateway)

    def step(self) -> dict[str, Output]:
        """Launch one step, and return what there is to tell each gateway."""
        began, inflight = time.monotonic(), None
        if launched := self._steps.launch():
            inflight = Download(launched[0]), launched[1]
            for group, *_ in launched[1]:
                if group.vectors is None:
                    request, shape = group.request, self.shape
                    rows = len(request.tokens if shape.per_token else group.lengths)
                    group.vectors = np.empty((rows, shape.vector_size), np.float32)
                    self._outputs.to(request.gateway).admitted[request.number] = began
        self._process_output()
        self._inflight = inflight
        if not self._overlap:
            self._process_output()
        return self._outputs.take(self.load())

    def _process_output(self) -> None:
        inflight, self._inflight = self._inflight, None
        if inflight is None:
            return
        vectors, end = inflight[0].wait()[0], 0
        for group, first, rows, finished in inflight[1]:
            end += rows
            if not group.unfinished:  # it was aborted
                continue
            assert group.vectors is not None
            group.vectors[first : first + rows] = vectors[end - rows : end]
            group.unfinished -= finished
            if not group.unfinished:
                gateway, number = group.request.gateway, group.request.number
                output = self._outputs.to(gateway)
                output.vectors[number] = group.vectors.tobytes()
                output.finished.append(Finished(number, Finish.STOP))
                if group.cached_tokens:
                    output.cached_tokens[number] = group.cached_tokens
                self.abort(gateway, number)


def _checked(job: Job, shape: Shape) -> tuple[Texts, Ints, list[int]]:
    """A last check, so that a faulty gateway cannot make a kernel read out of bounds."""
    if (texts := job.texts) is None:
        raise ValueError("This worker's model pools texts into vectors, and does not generate.")
    tokens = np.frombuffer(job.tokens, np.int32)
    lengths: list[int] = np.frombuffer(texts.lengths, np.int32).tolist()
    if min(lengths, default=0) < 1 or sum(lengths) != len(tokens):
        raise ValueError("a job's lengths must be positive, and add up to its tokens")
    if (longest := max(lengths)) > shape.context_length:
        raise ValueError(
            f"This model's maximum context length is {shape.context_length} tokens, but a text "
            f"has {longest}."
        )
    if len(tokens) > max(longest, GROUP_TOKENS):
        raise ValueError(f"a job of several texts may have {GROUP_TOKENS} tokens")
    if len(texts.seconds) not in (0, len(texts.lengths)) or not 0 <= texts.skipped < 2**31:
        raise ValueError("a job's `seconds` or `skipped` is out of range")
    if tokens.view(np.uint32).max() >= shape.vocab_size:
        raise ValueError(f"a token id lies outside the vocabulary of {shape.vocab_size}")
    return texts, tokens, lengths
