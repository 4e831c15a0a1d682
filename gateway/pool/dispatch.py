"""Getting every request to a worker: at first, after a refusal, and after a crash or a drain."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.budget import Budget
from trunkline.gateway.pool.prefill_decode import PrefillDecodeRouter
from trunkline.gateway.pool.quarantine import QUARANTINE_CRASHES, Quarantine
from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.pool.worker_client import State, WorkerClient
from trunkline.protocol.wire import HEARTBEAT_INTERVAL, Job, Refusal, Refused
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings.pool import PoolSettings

# New requests that one key may have waiting in a gateway while no worker is up.
MAX_WAITING_REQUESTS = 4096
MAX_WAITING_TOKENS = 16_000_000

# Seconds for which a quarantine waits, if it would risk the only worker up while others restart.
LAST_WORKER_GRACE = 30.0
# Seconds without a crash or a new worker before a request's second quarantine. By then the
# requests that shared the first crash, any gateway's, have done what harm they can.
SECOND_QUARANTINE_DELAY = 2.0
# Seconds after a crash for which moves wait until every worker has answered a ping. Without the
# wait, the first to answer would get them all.
PING_WAIT = 0.5

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, settings: PoolSettings, gateway_index: int, metrics: GatewayMetrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._router = PrefillDecodeRouter(settings, gateway_index)
        self._workers: list[WorkerClient] = []
        self._ready: list[WorkerClient] = []
        # The ready ones that do not lag, or else all of them.
        self._responsive: list[WorkerClient] = []
        self._departing: list[WorkerClient] = []
        self._waiting: dict[RequestState, None] = {}  # in order
        self._waiting_requests = Budget(2 * MAX_WAITING_REQUESTS)
        self._waiting_tokens = Budget(2 * MAX_WAITING_TOKENS)
        # Ids of the workers that lack its adapter.
        self._unable: dict[RequestState, set[str | None]] = {}
        self._quarantine = Quarantine()
        self._outage = 0.0  # seconds since a worker was last ready
        self._since_crash = LAST_WORKER_GRACE
        self._since_change = 0.0  # seconds since the ready ones last changed
        self._room = 0  # for replay, as `resume` last left it
        self._closing: ApiError | None = None

    def set_workers(self, workers: Sequence[WorkerClient]) -> None:
        """Call whenever one has changed its state."""
        self._workers = sorted(workers, key=lambda worker: worker.url)
        ready = [worker for worker in self._workers if worker.ready]
        if ready != self._ready:
            self._ready, self._since_change = ready, 0.0
            self._router.set_ready(ready)
        self._responsive = [worker for worker in self._ready if not worker.lagging] or self._ready
        self._departing = [w for w in self._workers if w.connected and not w.ready]
        if self._ready:
            self._outage = 0.0

    def submit(self, request: RequestState) -> ApiError | None:
        """Returns the error that ends it, for the caller to report on a later turn."""
        if self._closing:
            return self._closing
        workers = self._responsive
        if request.job.images:
            seeing = [worker for worker in self._workers if worker.info and worker.info.images]
            if workers and not seeing:
                return ApiError("No worker of this server takes images.", code="no_images")
            ready = [worker for worker in seeing if worker.ready]
            workers = [worker for worker in ready if worker in workers] or ready
        if workers:
            worker = self._router.choose(self._router.narrow(workers, request), request)
            return self._send(worker, request, request.job)
        if self._outage >= self._settings.failover_timeout:
            return _no_worker()
        tenant = request.job.tenant
        if not (
            self._waiting_requests.has_room(tenant, 1)
            and self._waiting_tokens.has_room(tenant, request.length)
        ):
            return _overloaded("No worker is up, and too many requests already wait for one.")
        self._wait(request)
        return None

    def adopt(self, request: RequestState) -> None:
        """It waits its turn to be replayed, like one whose worker has failed."""
        self._wait(request)
        asyncio.get_running_loop().call_soon(self.resume)

    def refused(self, worker: WorkerClient, request: RequestState, refused: Refused) -> None:
        if refused.reason == Refusal.INVALID and not request.accepted:
            request.end(ApiError(refused.message))
            return
        if refused.reason == Refusal.UNCACHED:
            request.declined = True
            worker.awaited.add(request)
            self._move(request, self._able(request) or [worker])
            return
        if refused.reason == Refusal.UNABLE:
            self._pass_over(worker, request, refused)
            return
        request.refused_by += (worker.url,)
        others = [w for w in self._able(request) if w.url not in request.refused_by]
        if others and request.crashes < QUARANTINE_CRASHES:
            self._move(request, others)
        elif refused.reason == Refusal.INVALID:
            request.end(_not_resumed(refused))
        elif request.accepted:
            self._wait(request)  # it was promised an answer, so it tries again after a tick
        else:
            request.end(_overloaded(refused.message))

    def prefilled(self, worker: WorkerClient, request: RequestState) -> None:
        """Hand it over. With nowhere to go it finishes where it is, even on a draining worker."""
        request.pages_from = worker.pages_at
        worker.handed.add(request)
        self._move(request, self._able(request) or [worker])

    def lost(self, worker: WorkerClient, requests: list[RequestState], crashed: bool) -> None:
        quarantined = self._quarantine.interrupted(worker)
        if crashed:
            self._since_crash = 0.0
            # Workers often fail together, and a move to a dead one would count as a second crash.
            for other in self._ready:
                other.ping()
        for request in requests:
            if request.ended:  # by the listener of an earlier one
                continue
            request.crashes += crashed
            request.pages_from = ""
            if (outcome := request.outcome()) is not None:
                request.end(outcome)
            elif request is quarantined and request.crashes >= self._settings.max_request_crashes:
                message = (
                    f"The request was given up: {request.crashes} workers in a row failed while "
                    f"running it, the last because {worker.reason}."
                )
                log.error("%s", message)
                request.end(ApiError(message, status=422, code="request_crashes_workers"))
            else:
                self._metrics.failover()
                # Once one choice of a request is given up, its siblings need no quarantine.
                self._wait(request, first=request is quarantined)
        self.resume()

    def delivered(self) -> None:
        """An output may have ended a quarantine, or made room for more replay."""
        if self._quarantine.review() or (
            (self._waiting or self._departing) and self._replay_room() > self._room
        ):
            self.resume()

    def quarantine_granted(self, worker: WorkerClient) -> None:
        request = self._next_to_quarantine()
        if request and worker in self._able(request):
            self._quarantine.begin(request)
            self._move(request, [worker])
        else:
            self._quarantine.end()

    def tick(self) -> None:
        self._since_crash += HEARTBEAT_INTERVAL
        self._since_change += HEARTBEAT_INTERVAL
        self._outage = 0.0 if self._ready else self._outage + HEARTBEAT_INTERVAL
        self._router.tick()
        self._unable = {request: ids for request, ids in self._unable.items() if not request.ended}
        for request in list(self._waiting):
            request.refused_by = ()
            request.stranded = 0.0 if self._able(request) else request.stranded + HEARTBEAT_INTERVAL
            if request.stranded > self._settings.failover_timeout:
                request.end(_no_worker(others_up=bool(self._ready)))
        self._quarantine.review()
        self.resume()

    def resume(self) -> None:
        """Move what waits, then what departing workers run, as far as the pace allows."""
        if self._since_crash < PING_WAIT and any(worker.pings for worker in self._responsive):
            return
        leaving = [r for worker in self._departing for r in worker.inflight.requests.values()]
        # Another key's replays may stand in a full queue for long, so each key may have one.
        busy = {r.job.tenant for worker in self._ready for r in worker.inflight.replaying.lengths}
        room = self._replay_room()
        for request in _in_turns([*self._waiting, *leaving]) if self._ready else ():
            paced = request.job.tenant in busy
            if paced and not room:
                continue
            if (
                request.ended
                or request.crashes >= QUARANTINE_CRASHES
                or request.outcome() is not None
            ):
                continue
            request.pages_from = ""  # long since, perhaps, and without the answer's pages
            able = [w for w in self._able(request) if w.url not in request.refused_by]
            if targets := [w for w in able if self._takes_replay(w, paced)]:
                if request not in self._waiting:
                    self._metrics.failover()
                self._move(request, targets)
                busy.add(request.job.tenant)
                room = self._replay_room()
        self._room = self._replay_room()
        if self._quarantine.idle and (chosen := self._next_to_quarantine()):
            # Every gateway asks the first, so that one worker at most is at risk.
            self._quarantine.ask(self._able(chosen)[0])

    def close(self, error: ApiError) -> None:
        self._closing = error
        for request in list(self._waiting):
            request.end(error)

    def _pass_over(self, worker: WorkerClient, request: RequestState, refused: Refused) -> None:
        """Try all other workers, of either role. An answer that has begun also awaits a restart."""
        self._unable.setdefault(request, set()).add(worker.worker_id)
        others = self._able(request)
        if others and request.crashes < QUARANTINE_CRASHES:
            self._move(request, others)
        elif others or (request.accepted and self._restarting()):
            self._wait(request)
        else:
            request.end(_not_resumed(refused) if request.accepted else ApiError(refused.message))

    def _restarting(self) -> bool:
        return any(w.state in (State.CONNECTING, State.DRAINING) for w in self._workers)

    def _takes_replay(self, worker: WorkerClient, paced: bool) -> bool:
        full = worker.inflight.replaying.tokens >= self._settings.max_replay_tokens
        return not (worker.pings or worker.lagging or (paced and full))

    def _replay_room(self) -> int:
        limit = self._settings.max_replay_tokens
        return sum(max(limit - worker.inflight.replaying.tokens, 0) for worker in self._ready)

    def _able(self, request: RequestState) -> list[WorkerClient]:
        """The ready workers that could carry it on, of the role that is next."""
        able = [worker for worker in self._ready if worker.info and request.fits(worker.info)]
        if unable := self._unable.get(request):
            able = [worker for worker in able if worker.worker_id not in unable]
        responsive = [worker for worker in able if worker in self._responsive]
        return self._router.narrow(responsive or able, request)

    def _move(self, request: RequestState, workers: Sequence[WorkerClient]) -> None:
        if request.withdraw:
            request.withdraw(request)
        worker = self._router.choose(workers, request)
        assert worker.info
        if error := self._send(worker, request, request.next_job(worker.info.context_length)):
            request.end(error)

    def _send(self, worker: WorkerClient, request: RequestState, job: Job) -> ApiError | None:
        try:
            worker.submit(request, self._router.part(worker, request, job))
        except (OverflowError, UnicodeError) as error:
            return ApiError(f"The request holds a value that cannot be sent to a worker: {error}")
        return None

    def _wait(self, request: RequestState, *, first: bool = False) -> None:
        if first:
            self._waiting = {request: None} | self._waiting
        else:
            self._waiting[request] = None
        self._count_waiting(request, 1)
        request.withdraw = self._stop_waiting

    def _stop_waiting(self, request: RequestState) -> None:
        del self._waiting[request]
        self._count_waiting(request, -1)
        request.withdraw = None
        request.stranded = 0.0

    def _count_waiting(self, request: RequestState, sign: int) -> None:
        self._waiting_requests.add(request.job.tenant, sign)
        self._waiting_tokens.add(request.job.tenant, sign * request.length)

    def _next_to_quarantine(self) -> RequestState | None:
        """The request to quarantine now, if there is one and the time is right."""
        if len(self._ready) == 1 and self._restarting() and self._since_crash < LAST_WORKER_GRACE:
            return None
        for request in self._waiting:
            if (
                request.crashes >= QUARANTINE_CRASHES
                and not request.refused_by
                and self._able(request)
            ):
                again = request.crashes > QUARANTINE_CRASHES
                return None if again and self._since_change < SECOND_QUARANTINE_DELAY else request
        return None


def _in_turns(requests: list[RequestState]) -> Iterator[RequestState]:
    """One of each key's in turn, and each key's in order."""
    by_tenant: dict[str, list[RequestState]] = {}
    for request in requests:
        by_tenant.setdefault(request.job.tenant, []).append(request)
    return filter(None, chain.from_iterable(zip_longest(*by_tenant.values())))


def _overloaded(message: str) -> ApiError:
    return ApiError(message, status=429, code="overloaded")


def _not_resumed(refused: Refused) -> ApiError:
    message = f"The request could not be resumed on another worker: {refused.message}"
    return ApiError(message, status=500)


def _no_worker(*, others_up: bool = False) -> ApiError:
    which = " with the weights and context that this answer needs" if others_up else ""
    message = f"No worker{which} came up within --failover-timeout."
    return ApiError(message, status=503, code="no_worker")
