"""Which role gets a request next, where some workers prefill and others decode.

A long prompt is first offered to the decode worker that the router picks, which takes it if it has
most of it cached. Otherwise a prefill worker runs it for one token, and the decode worker resumes
it with that worker's pages. Any worker can run a whole job, and does if the other role is missing.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from trunkline.gateway.pool.quarantine import QUARANTINE_CRASHES
from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.pool.routing import make_router
from trunkline.gateway.pool.worker_client import WorkerClient
from trunkline.protocol.wire import Job
from trunkline.shared.settings.pool import PoolSettings


class PrefillDecodeRouter:
    def __init__(self, settings: PoolSettings, gateway_index: int) -> None:
        self._long = settings.disaggregation_min_tokens
        self._router = make_router(settings.load_balance_method, gateway_index)
        self._prefill_router = make_router(settings.load_balance_method, gateway_index)
        self._prefill: list[WorkerClient] = []
        self._others: list[WorkerClient] = []
        self._paired = False  # both roles have a ready worker

    def set_ready(self, workers: Sequence[WorkerClient]) -> None:
        self._prefill = [worker for worker in workers if worker.role == "prefill"]
        self._others = [worker for worker in workers if worker.role != "prefill"]
        self._paired = bool(self._prefill) and any(w.role == "decode" for w in self._others)

    def tick(self) -> None:
        self._router.refresh(self._others)
        self._prefill_router.refresh(self._prefill)
        for worker in self._others:
            for request in [r for r in worker.awaited.lengths if r.ended or not r.prefilling]:
                worker.awaited.discard(request)

    def narrow(self, workers: list[WorkerClient], request: RequestState) -> list[WorkerClient]:
        """Those of the role that is next, or all of them if none has it."""
        if weights := request.route.weights:
            alike = [w for w in workers if w.info and w.info.weights_fingerprint == weights]
            workers = alike or workers
        if not self._prefill:
            return workers
        prefill = (request.declined or request.accepted) and self._may_split(request)
        return [worker for worker in workers if (worker.role == "prefill") == prefill] or workers

    def choose(self, workers: Sequence[WorkerClient], request: RequestState) -> WorkerClient:
        """`workers` are of one role."""
        if len(workers) == 1:
            return workers[0]
        if request.declined:
            for worker in workers:
                if request in worker.awaited.lengths:
                    return worker
        router = self._prefill_router if workers[0].role == "prefill" else self._router
        return router.choose(workers, request.job, request.route)

    def part(self, worker: WorkerClient, request: RequestState, job: Job) -> Job:
        """The part of `job` that is `worker`'s, which must then be sent to it."""
        request.prefilling = False
        if worker.role == "decode":
            if request.pages_from:
                return replace(job, pages_from=request.pages_from)
            if self._may_split(request) and not (request.declined or request.accepted):
                return replace(job, prefill_limit=self._long)
        elif worker.role == "prefill" and self._may_split(request):
            sampling, tokens = job.sampling, request.length - job.prompt_length + 1
            if tokens < sampling.max_tokens:
                request.prefilling = True
                least = min(sampling.min_tokens, tokens)
                return replace(job, sampling=replace(sampling, max_tokens=tokens, min_tokens=least))
        return job

    def _may_split(self, request: RequestState) -> bool:
        return (
            self._paired
            and request.length >= self._long
            and not request.pages_from  # it has been
            and request.crashes < QUARANTINE_CRASHES  # a quarantine is on one worker
        )
