"""A gateway's workers, behind one interface that hides their coming and going."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence

import zmq
from msgspec import Struct
from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.discovery import WorkerDiscovery
from trunkline.gateway.pool.dispatch import Dispatcher
from trunkline.gateway.pool.request_state import NO_PIXELS, Listener, RequestState
from trunkline.gateway.pool.routing import Route
from trunkline.gateway.pool.worker_client import Mesh, State, WorkerClient
from trunkline.protocol.rollouts import PoolState
from trunkline.protocol.wire import (
    HEARTBEAT_INTERVAL,
    ROLES,
    Cancel,
    Drain,
    FlushCache,
    Job,
    Load,
    Refused,
    Welcome,
    WorkerInfo,
)
from trunkline.shared.child import StartupError
from trunkline.shared.metrics import GatewayMetrics, WorkerSample
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import GatewayKeys

MAX_SOCKETS = 16384  # three for each worker


class WorkerStatus(Struct):
    url: str
    source: str  # the configured or added URL that led to it
    # connecting, ready, paused, updating, asleep, outdated, draining, refused or leaving
    state: str
    reason: str  # why it is not ready
    load: Load  # from all gateways
    info: WorkerInfo | None


def worker_address(url: str, keys: GatewayKeys) -> Address:
    """Raises ValueError unless a gateway with these keys could connect to it."""
    address = parse_address(url)
    if address.host == "*":
        raise ValueError(f"{url} names no host to connect to")
    keys.check(address)
    return address


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        endpoints: Iterable[str],
        gateway_index: int,
        tokenizer_fingerprint: str,
        metrics: GatewayMetrics,
        *,
        needs_lora: bool = False,
        needs_routes: bool = False,
        deterministic: bool = False,
        pooling: str = "",
    ) -> None:
        """Serves `endpoints` and `settings.worker_urls`. Raises StartupError."""
        self._keys = GatewayKeys(settings)
        self._needs_lora = needs_lora
        self._needs_routes = needs_routes
        self._deterministic = deterministic
        self._pooling = pooling
        try:
            own = [self.check_url(url) for url in endpoints]
            configured = [*own, *map(self.check_url, settings.worker_urls)]
        except ValueError as error:
            raise StartupError(str(error)) from error
        # The supervisor gives its workers new addresses at each start, but keeps their order.
        self._names = {address: f"worker-{index}" for index, address in enumerate(own)}
        self.tokenizer_fingerprint = tokenizer_fingerprint
        self.info: WorkerInfo | None = None  # the limits that hold on every worker
        self.state = PoolState()  # the newest that it has made, or heard of from a worker
        self.on_cancel: Callable[[str, str | None], object] = lambda tenant, name: None
        self.discovery = WorkerDiscovery(configured, self._set_workers)
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._mesh = Mesh(context, settings, self._keys, gateway_index, tokenizer_fingerprint)
        self._workers: dict[Address, WorkerClient] = {}
        self._sources: dict[Address, Address] = {}
        self._listed: dict[Address, Address] = {}  # as discovery has them
        self._dispatcher = Dispatcher(settings, gateway_index, metrics)
        self._ready = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        metrics.workers = self._samples

    async def start(self) -> None:
        """Begin connecting. It does not wait for a worker."""
        self.discovery.set_overrides(self.discovery.overrides)
        self._tick()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.discovery.close()
        workers, self._workers, self._listed = self._workers, {}, {}
        self.changed()
        error = ApiError("The gateway is shutting down.", status=503, code="shutting_down")
        for worker in workers.values():
            for request in worker.close():
                request.end(error)
        self._dispatcher.close(error)
        self._mesh.context.term()

    @property
    def healthy(self) -> bool:
        """Whether some worker's step loop advances and takes new requests."""
        return self._ready.is_set()

    @property
    def ready_workers(self) -> int:
        return sum(worker.ready for worker in self._workers.values())

    @property
    def halted(self) -> str:
        """Why requests wait at the workers, if they do."""
        infos = (worker.info for worker in self._workers.values() if worker.ready)
        holding = [bool(info and info.rollout and info.rollout.holding) for info in infos]
        return self.state.halted or ("updating" if holding and all(holding) else "")

    @property
    def version(self) -> str:
        """Of the weights that new requests get."""
        if named := self.state.version or self.state.fingerprint:
            return named
        info = self.info
        return (info.rollout.version if info.rollout else info.weights_fingerprint) if info else ""

    async def wait_ready(self) -> None:
        await self._ready.wait()

    def submit(
        self, job: Job, listener: Listener, route: Route, pixels: Mapping[bytes, bytes] = NO_PIXELS
    ) -> RequestState:
        """`pixels` has those of `job.images`, by digest. Any worker may ask until the job ends."""
        request = RequestState(job, listener, route, pixels)
        if error := self._dispatcher.submit(request):
            asyncio.get_running_loop().call_soon(request.end, error)
        return request

    def resume(
        self,
        job: Job,
        listener: Listener,
        route: Route,
        tokens: Sequence[int],
        weights: tuple[str, str],
        pixels: Mapping[bytes, bytes] = NO_PIXELS,
    ) -> RequestState:
        """Carry on another gateway's request. If it has an `outcome`, the caller must end it."""
        request = RequestState(job, listener, route, pixels)
        request.generated.extend(tokens)
        request.accepted, (request.weights, request.fingerprint) = True, weights
        self._dispatcher.adopt(request)
        return request

    def unanswered(self, tenant: str) -> int:
        """How many of a tenant's requests workers have been sent, and not yet taken or refused."""
        sent = (worker.inflight.unanswered.lengths for worker in self._workers.values())
        return sum(request.job.tenant == tenant for requests in sent for request in requests)

    async def flush_cache(self) -> None:
        """Returns when no later request, through whichever gateway, can come before the flush."""
        workers = self._connected()
        for worker in workers:
            worker.send(FlushCache())
        await asyncio.gather(*(worker.ping().wait() for worker in workers))

    def relay(self, cancel: Cancel) -> None:
        """Have every other gateway's `on_cancel` called.

        It goes through one worker, or a late copy could end a later request of the same name.
        """
        if workers := self._connected():
            min(workers, key=lambda w: (not w.ready, w.lagging, w.silence)).send(cancel)

    def drain(self, address: Address) -> bool:
        """Make a worker hand on every gateway's requests and exit. False if it is not connected."""
        for endpoint, worker in self._workers.items():
            by_host_name = address.scheme == "tcp" and address == self._sources[endpoint]
            if worker.connected and (address == endpoint or by_host_name):
                worker.send(Drain())
                return True
        return False

    def workers(self) -> list[WorkerStatus]:
        halted = self.halted
        return [
            WorkerStatus(
                worker.url,
                str(self._sources[address]),
                self._describe(worker, halted),
                worker.reason or worker.outdated,
                worker.load,
                worker.info,
            )
            for address, worker in sorted(self._workers.items())
        ]

    def members(self) -> list[WorkerClient]:
        """Those that serve, or would with the pool's weights."""
        return [w for w in self._connected() if w.state is State.READY and not w.leaving]

    def check_url(self, url: str) -> Address:
        """Raises ValueError unless this gateway could connect to it."""
        return worker_address(url, self._keys)

    # The rest of the public methods are the `Observer` that workers report to.

    def objection(self, welcome: Welcome) -> str | None:
        if welcome.info.role not in ROLES:
            return f"its role is {welcome.info.role!r}, which this release cannot use"
        if not (welcome.info.lark and welcome.shares and welcome.rollouts):
            return "its release cannot follow this gateway's jobs; upgrade the workers first"
        if self._needs_lora and not welcome.info.lora:
            return "it was started without --enable-lora, which this gateway has"
        if self._needs_routes and not welcome.info.routes:
            return "it was started without --enable-return-routed-experts, which this gateway has"
        if self._deterministic and (unlike := self._unlike(welcome.info.arithmetic)):
            return unlike
        if welcome.info.pooling != self._pooling:
            theirs, ours = (each or "generate" for each in (welcome.info.pooling, self._pooling))
            return f"its task is {theirs!r}, and this gateway's is {ours!r}; give both one --task"
        for worker in self._workers.values():
            if worker.worker_id == welcome.worker_id and not worker.leaving:
                return f"it is the same worker as {worker.url}"
        return None

    def changed(self) -> None:
        self._update_members()
        self._refresh()
        self._dispatcher.resume()

    def follow(self, state: PoolState) -> None:
        """Keep the newer, and pass that to the workers that are behind."""
        if state.age > self.state.age:
            self.state = state
        for worker in self._workers.values():
            worker.tell(self.state)
        self.changed()

    def delivered(self) -> None:
        self._dispatcher.delivered()

    def lost(self, worker: WorkerClient, requests: list[RequestState], crashed: bool) -> None:
        self._refresh()
        self._dispatcher.lost(worker, requests, crashed)

    def refused(self, worker: WorkerClient, request: RequestState, refused: Refused) -> None:
        self._dispatcher.refused(worker, request, refused)

    def prefilled(self, worker: WorkerClient, request: RequestState) -> None:
        self._dispatcher.prefilled(worker, request)

    def quarantine_granted(self, worker: WorkerClient) -> None:
        self._dispatcher.quarantine_granted(worker)

    def cancelled(self, cancel: Cancel) -> None:
        self.on_cancel(cancel.tenant, cancel.name)

    def _unlike(self, arithmetic: str) -> str | None:
        """Why a worker would not give the bits that the others do."""
        if not arithmetic:
            return "it was started without --enable-deterministic-inference, which this gateway has"
        for worker in self.members():
            if worker.info and worker.info.arithmetic != arithmetic:
                return (
                    f"it is {arithmetic!r} and {worker.url} is {worker.info.arithmetic!r}, but "
                    "--enable-deterministic-inference needs all alike"
                )
        return None

    def _describe(self, worker: WorkerClient, halted: str) -> str:
        if worker.leaving or worker.state is not State.READY:
            return "leaving" if worker.leaving else worker.state.value
        return "outdated" if worker.outdated else halted or "ready"

    def _connected(self) -> list[WorkerClient]:
        return [worker for worker in self._workers.values() if worker.connected]

    def _set_workers(self, sources: dict[Address, Address]) -> None:
        self._listed = sources
        self.changed()

    def _update_members(self) -> None:
        """The listed workers, and the attention groups that those name."""
        sources = dict(self._listed)
        for address in self._listed.keys() & self._workers.keys():
            for index, group in enumerate(self._workers[address].groups, 1):
                sources.setdefault(group, address)
                if address in self._names:
                    self._names[group] = f"{self._names[address]}.{index}"
        self._sources |= sources
        for address in sources.keys() - self._workers.keys():
            self._workers[address] = WorkerClient(address, self._mesh, self)
        for address, worker in self._workers.items():
            worker.leaving = address not in sources

    def _refresh(self) -> None:
        workers = list(self._workers.values())
        self._dispatcher.set_workers(workers)
        infos = [worker.info for worker in workers if worker.ready and worker.info]
        if not infos:
            self._ready.clear()
            return
        self._ready.set()
        self.info = replace(
            infos[0],
            vocab_size=min(info.vocab_size for info in infos),
            context_length=min(info.context_length for info in infos),
            total_pages=min(info.total_pages for info in infos),
            max_running_requests=min(info.max_running_requests for info in infos),
            recurrent=any(info.recurrent for info in infos),  # one may have a hybrid to draft
            images=any(worker.info.images for worker in workers if worker.info),
        )

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_INTERVAL, self._tick)
        for address, worker in list(self._workers.items()):
            if worker.leaving and not worker.inflight.requests:
                del self._workers[address], self._sources[address]
                self.lost(worker, worker.close(), crashed=False)
            else:
                worker.tick()
        self._refresh()
        self._dispatcher.tick()

    def _samples(self) -> list[WorkerSample]:
        up = {w for w in self._workers.values() if w.state is State.READY and not w.outdated}
        return [
            WorkerSample(w.url, self._names.get(at, w.url), w in up, w.load, w.info)
            for at, w in self._workers.items()
        ]
