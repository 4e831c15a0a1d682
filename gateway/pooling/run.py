"""A running pooling request: it feeds its groups to the workers, and gathers their vectors."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trunkline.gateway.admission import Active
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Usage
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.pool.request_state import RequestState, Stage
from trunkline.gateway.pool.routing import Route
from trunkline.gateway.request import Request
from trunkline.protocol.sampling import Logprob
from trunkline.protocol.wire import Finish, Job
from trunkline.shared.metrics import GatewayMetrics, Generated, Outcome

Vectors: TypeAlias = NDArray[np.float32]  # [texts or tokens, size]

_NUMBER_BYTES = 32  # in the array, and twice as text
_TOKEN_BYTES = 4


class Part:
    """The pool's listener for one job."""

    __slots__ = ("job", "route", "rows", "run", "state")

    def __init__(self, run: "PoolingRun", job: Job, route: Route, rows: slice) -> None:
        self.run = run
        self.job = job
        self.route = route
        self.rows = rows
        self.state: RequestState | None = None

    def accepted(self) -> None:
        self.run.accepted = True

    def finished(self, reason: Finish, cached_tokens: int, /) -> None:
        self.run.gather(self, cached_tokens)

    def failed(self, error: ApiError, /) -> None:
        self.run.fail(error)

    def prompt_logprobs(self, logprobs: list[Logprob], /) -> None:
        raise AssertionError("a job with texts has no logprobs")

    def token(self, token: int, logprob: Logprob | None, /) -> None:
        raise AssertionError("a job with texts has no tokens")

    def flush(self) -> None:
        pass


class PoolingRun:
    """Close it, or use it in `with`, once its vectors have been encoded."""

    def __init__(
        self,
        request: Request,
        timeout: float | None,
        metrics: GatewayMetrics,
        on_over: Callable[[Active], None],
        on_close: Callable[[Active], None],
    ) -> None:
        self.request = request
        self.usage = Usage()
        self.lengths: Sequence[int] = ()  # of each text
        self.shape = 0, 0  # of the vectors, which are not allocated until it has been admitted
        self.vectors: Vectors = np.empty(self.shape, np.float32)
        self.accepted = False
        self.over = False
        self._metrics = metrics
        self._on_over = on_over
        self._on_close = on_close
        self._arrival = time.monotonic()
        self._admitted: float | None = None
        self._weights = ""  # the fingerprint of the workers that compute all of its vectors
        self._unsent: deque[Part] = deque()
        self._gathered: list[Part] = []
        self._sent: set[Part] = set()
        self._room = 0  # tokens that may still be sent
        self._error: ApiError | None = None
        self._ended = asyncio.Event()
        self._deadline = None
        if timeout:
            message = f"The request did not finish within its deadline of {timeout:g} seconds."
            late = ApiError(message, status=408, code="request_timeout")
            self._deadline = asyncio.get_running_loop().call_later(timeout, self.fail, late)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def refused(self) -> bool:
        return self._error is not None and not self.accepted

    @property
    def held_bytes(self) -> int:
        return math.prod(self.shape) * _NUMBER_BYTES + self.usage.prompt_tokens * _TOKEN_BYTES

    async def compute(
        self, parts: list[Part], pool: Pool, window: int, finish: Callable[[bytes], Vectors]
    ) -> None:
        """Workers have about `window` tokens at a time, so that later requests need not wait."""
        self.vectors = np.empty(self.shape, np.float32)
        self._pool, self._finish_vectors = pool, finish
        self._unsent, self._room = deque(parts), window
        self._send()
        await self._ended.wait()
        self.check()

    def gather(self, part: Part, cached_tokens: int) -> None:
        state, part.state = part.state, None  # they point to each other
        assert state is not None
        self._sent.remove(part)
        self._admitted = self._admitted or state.admitted_at
        if state.weights != self._weights:
            self._change_weights(state.weights)
        self._gathered.append(part)
        self.usage.cached_tokens += cached_tokens
        try:
            self.vectors[part.rows] = self._finish_vectors(state.vectors)
        except ApiError as error:
            self.fail(error)
            return
        self._room += part.job.prompt_length
        self._send()
        if not self._sent:
            self._end("stop")

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def fail(self, error: ApiError, outcome: Outcome = "error") -> None:
        if not self.over:
            self._error = error
            self._end(outcome)

    def abort(self) -> None:
        self.fail(ApiError("The request was aborted.", code="request_aborted"), "abort")

    def discard(self, error: ApiError) -> None:
        self.fail(error)

    def close(self) -> None:
        self._end("abort")
        self._on_close(self)

    def stages(self) -> list[Stage]:
        return [part.state.stage for part in self._sent if part.state] or ["held"]

    def _send(self) -> None:
        while self._unsent and (self._room > 0 or not self._sent):
            self._sent.add(part := self._unsent.popleft())
            self._room -= part.job.prompt_length
            route = replace(part.route, weights=self._weights)
            part.state = self._pool.submit(part.job, part, route)
            self._weights = self._weights or part.state.weights

    def _change_weights(self, weights: str) -> None:
        """No worker has the earlier ones any more. Vectors of the two cannot be compared."""
        self._weights, self.usage.cached_tokens = weights, 0
        self._room += sum(part.job.prompt_length for part in self._sent)
        self._unsent.extendleft([*self._gathered, *self._sent])
        self._withdraw()

    def _withdraw(self) -> None:
        for part in self._sent:
            state, part.state = part.state, None
            if state:
                state.abort()
        self._sent.clear()
        self._gathered.clear()

    def _end(self, outcome: Outcome) -> None:
        if self.over:
            return
        self.over = True
        self._withdraw()
        self._unsent.clear()
        if self._deadline is not None:
            self._deadline.cancel()
        self._ended.set()
        self._on_over(self)
        if self.accepted and not self.request.caller.probe:
            self._report(outcome)

    def _report(self, outcome: Outcome) -> None:
        usage, caller = self.usage, self.request.caller
        seconds, tokens = time.monotonic() - self._arrival, usage.prompt_tokens
        if outcome == "stop":
            self._metrics.first_token(seconds, tokens, 0)
        self._metrics.generated(
            Generated(
                caller.request_id,
                outcome,
                tokens,
                usage.cached_tokens,
                output_tokens=0,
                seconds=seconds,
                first_token_seconds=seconds if outcome == "stop" else None,
                admitted_seconds=self._admitted and self._admitted - self._arrival,
                lengths=[(tokens, 0)],
            )
        )
        if receipt := caller.receipt:
            receipt.prompt_tokens, receipt.cached_tokens = tokens, usage.cached_tokens
            receipt.output_tokens, receipt.outcome = 0, outcome
