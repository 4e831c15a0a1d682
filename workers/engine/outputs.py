"""Gathers what a step has to say into one message per gateway."""

import time

import numpy as np

from trunkline.protocol.sampling import Logprob
from trunkline.protocol.wire import Load, Output
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request

_UNSET = Load()


class Outputs:
    def __init__(self, rows: int) -> None:
        self._pending: dict[str, Output] = {}
        self._indices: dict[str, int] = {}
        self._gateway = np.zeros(rows, np.int32)
        self._number = np.zeros(rows, np.int64)

    def to(self, gateway: str) -> Output:
        output = self._pending.get(gateway)
        if output is None:
            output = self._pending[gateway] = Output(_UNSET)
        return output

    def admit(self, request: Request) -> None:
        index = self._indices.get(request.gateway)
        if index is None:
            index = self._indices[request.gateway] = max(self._indices.values(), default=0) + 1
        self._gateway[request.row] = index
        self._number[request.row] = request.number
        output = self.to(request.gateway)
        output.admitted[request.number] = time.monotonic()
        if request.cached_tokens:
            output.cached_tokens[request.number] = request.cached_tokens

    def want(self, request: Request, digest: bytes) -> None:
        self.to(request.gateway).wanted.setdefault(request.number, []).append(digest)

    def forget(self, gateway: str) -> None:
        self._indices.pop(gateway, None)
        self._pending.pop(gateway, None)

    def add_tokens(self, rows: Ints, tokens: Ints, logprobs: dict[int, Logprob]) -> None:
        """At most once between two `take`s. `logprobs` is by index into `rows`."""
        gateways, numbers = self._gateway[rows], self._number[rows]
        present = set(gateways.tolist())
        for gateway, index in self._indices.items():
            if index not in present:
                continue
            theirs = gateways == index
            output = self.to(gateway)
            output.numbers, output.tokens = numbers[theirs].tobytes(), tokens[theirs].tobytes()
            if logprobs:
                places = enumerate(np.flatnonzero(theirs).tolist())
                output.logprobs = {i: logprobs[at] for i, at in places if at in logprobs}

    def take(self, load: Load) -> dict[str, Output]:
        outputs, self._pending = self._pending, {}
        for output in outputs.values():
            output.load = load
            if output.admitted:  # a gateway on another machine has another clock
                now = time.monotonic()
                output.admitted = {number: now - then for number, then in output.admitted.items()}
        return outputs
