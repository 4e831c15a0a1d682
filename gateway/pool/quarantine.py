"""Retrying, apart from others like it, a request that was in flight during several crashes.

A worker has one slot for such a request, which it gives to one gateway at a time. So when it dies
meanwhile, there is one request to blame, however many gateways there are.
"""

from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.pool.worker_client import WorkerClient
from trunkline.protocol.wire import AskQuarantine, EndQuarantine

QUARANTINE_CRASHES = 2  # one crash is any worker's bad luck, and its requests all resume at once


class Quarantine:
    def __init__(self) -> None:
        self._worker: WorkerClient | None = None  # whose slot this gateway waits for or holds
        self._request: RequestState | None = None

    @property
    def idle(self) -> bool:
        return self._worker is None

    def ask(self, worker: WorkerClient) -> None:
        self._worker = worker
        worker.send(AskQuarantine())

    def begin(self, request: RequestState) -> None:
        self._request = request

    def end(self) -> None:
        if self._worker:
            self._worker.send(EndQuarantine())
        self._worker = self._request = None

    def review(self) -> bool:
        """End it if the request has advanced or left, and say whether it has."""
        worker, request = self._worker, self._request
        if worker is None or request is None:
            return False
        if request.crashes and worker.inflight.requests.get(request.number) is request:
            return False
        self.end()
        return True

    def interrupted(self, worker: WorkerClient) -> RequestState | None:
        """The connection to `worker` has ended. Returns the request in quarantine there."""
        if worker is not self._worker:
            return None
        request, self._worker, self._request = self._request, None, None
        return request
