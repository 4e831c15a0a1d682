"""One sequence that the pool has taken, with all that another worker needs to carry it on."""

import logging
from array import array
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal, Protocol, TypeAlias

from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.routing import Route
from trunkline.protocol.sampling import Logprob
from trunkline.protocol.wire import Finish, Job, WorkerInfo

Stage: TypeAlias = Literal["held", "queued", "running"]

NO_PIXELS: Mapping[bytes, bytes] = MappingProxyType({})

log = logging.getLogger(__name__)


class Listener(Protocol):
    """Called on the event loop, never from inside `submit`. It may abort or submit requests.

    `accepted` and `prompt_logprobs` come at most once. Unless the request is aborted, exactly one
    of `finished` and `failed` ends it. `flush` follows each run of calls.
    """

    def accepted(self) -> None: ...

    def prompt_logprobs(self, logprobs: list[Logprob], /) -> None: ...

    def token(self, token: int, logprob: Logprob | None, /) -> None: ...

    def finished(self, reason: Finish, cached_tokens: int, /) -> None: ...

    def failed(self, error: ApiError, /) -> None: ...

    def flush(self) -> None: ...


class RequestState:
    """Outside the pool, call only `abort`, and read only what it reports of its progress."""

    __slots__ = (
        "accepted",
        "admitted_at",
        "cached_tokens",
        "crashes",
        "declined",
        "ended",
        "fingerprint",
        "generated",
        "job",
        "listener",
        "number",
        "pages_from",
        "pixels",
        "preemptions",
        "prefilling",
        "prompt_scored",
        "refused_by",
        "reported",
        "route",
        "routes",
        "routes_from",
        "stranded",
        "updates",
        "vectors",
        "versions",
        "weights",
        "withdraw",
    )

    def __init__(
        self, job: Job, listener: Listener, route: Route, pixels: Mapping[bytes, bytes] = NO_PIXELS
    ) -> None:
        self.job = job
        self.pixels = pixels  # of the job's images, by digest
        self.listener = listener
        self.route = route
        self.generated = array("i")  # every token that the listener has had
        self.routes = bytearray()  # the routed experts so far
        self.routes_from = job.routes_from  # the position after those
        self.vectors = b""  # of a job with `texts`, once it has finished
        self.cached_tokens = 0  # of the prompt, on the worker that produced the first token
        self.accepted = False
        self.reported: Stage = "held"  # no worker has a held one
        self.admitted_at: float | None = None  # when it first ran; an older worker does not say
        self.preemptions = 0
        self.prompt_scored = False
        self.ended = False
        self.number = -1  # of the current attempt
        self.withdraw: Callable[[RequestState], None] | None = None  # from wherever it is now
        # Of the worker that had it last: its two fingerprints, and its pool's count of updates.
        self.weights = self.fingerprint = ""
        self.updates = 0
        self.versions: list[tuple[int, str]] = []  # of the weights, each with its first token
        self.crashes = 0  # of workers, in a row, before it advanced
        self.refused_by: tuple[str, ...] = ()
        self.stranded = 0.0  # seconds without any worker that could take it
        self.declined = False  # by a decode worker, which lacks too much of the prompt
        self.prefilling = False  # the current attempt is for one token, before a KV transfer
        self.pages_from = ""  # the prefill worker that computed it, until its next worker is lost

    def abort(self) -> None:
        """Free it at once. The listener hears nothing more, but for a `flush` already due."""
        self.ended = True
        withdraw, self.withdraw = self.withdraw, None
        if withdraw:
            withdraw(self)

    @property
    def length(self) -> int:
        return len(self.job.tokens) // 4 + len(self.generated)

    @property
    def stage(self) -> Stage:
        unannounced = self.reported == "queued" and self.generated and self.admitted_at is None
        return "running" if unannounced else self.reported

    def runs_on(self, worker: WorkerInfo) -> None:
        """Note the weights that write its next token."""
        self.weights = worker.weights_fingerprint
        if rollout := worker.rollout:
            self.fingerprint, self.updates = rollout.fingerprint, rollout.pool.updates
            start = len(self.generated)
            if self.versions and self.versions[-1][0] == start:
                self.versions.pop()
            if not self.versions or self.versions[-1][1] != rollout.version:
                self.versions.append((start, rollout.version))

    def fits(self, worker: WorkerInfo) -> bool:
        """An answer goes on only with the weights that began it, or a later update of them."""
        begun = self.generated or self.prompt_scored or self.routes
        if begun and not self._follows_to(worker):
            return False
        if texts := self.job.texts:
            return max(memoryview(texts.lengths).cast("i")) <= worker.context_length
        return self.length < worker.context_length and (worker.images or not self.job.images)

    def outcome(self) -> Finish | None:
        """How it ends, if the worker sent the last token but died before saying so."""
        if not self.generated:
            return None
        if self.generated[-1] in self.job.sampling.stop_token_ids:
            return Finish.STOP
        answer = self.length - self.job.prompt_length
        return Finish.LENGTH if answer >= self.job.sampling.max_tokens else None

    def next_job(self, context_length: int) -> Job:
        """The job that carries on from the last delivered token."""
        job = self.job
        if job.texts:
            return replace(job, resumed=self.accepted)
        max_tokens = min(job.sampling.max_tokens, context_length - job.prompt_length)
        sampling = replace(
            job.sampling,
            max_tokens=max_tokens,
            min_tokens=min(job.sampling.min_tokens, max_tokens),
            prompt_logprobs=job.sampling.prompt_logprobs and not self.prompt_scored,
        )
        tokens = job.tokens + self.generated.tobytes()
        job = replace(job, tokens=tokens, sampling=sampling, routes_from=self.routes_from)
        return replace(job, resumed=self.accepted)

    def end(self, result: Finish | ApiError) -> None:
        """End it for a reason that is not in a worker's output."""
        if self.ended:
            return
        self.abort()
        try:
            if isinstance(result, ApiError):
                self.listener.failed(result)
            else:
                self.listener.finished(result, self.cached_tokens)
            self.listener.flush()
        except Exception:
            log.exception("A request's listener failed")

    def _follows_to(self, worker: WorkerInfo) -> bool:
        rollout = worker.rollout
        if rollout and (rollout.pool.updates or self.updates):
            return rollout.pool.updates >= self.updates
        # A response that the first release stored has only that release's fingerprint.
        same = not (rollout and self.fingerprint) or rollout.fingerprint == self.fingerprint
        return same and worker.weights_fingerprint == self.weights
