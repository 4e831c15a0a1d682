"""Keeps the gateways and workers of one machine running."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from trunkline.shared.child import Report, StartupError
from trunkline.shared.launch import GatewayLaunch, WorkerLaunch
from trunkline.shared.settings.server import ServerSettings
from trunkline.supervision.port import Port
from trunkline.supervision.process import Process

TICK = 0.05  # seconds between looks at the children
_STEADY = 10.0  # seconds of serving after which a death starts the back-off afresh
_HOLD_CONNECTIONS = 15.0  # seconds that connections wait for a gateway that is down
EXIT_GRACE = 2.0  # seconds to exit in, beyond the time for draining

log = logging.getLogger(__name__)


def back_off(failures: int) -> float:
    """Seconds to wait after this many failures in a row."""
    return 0.0 if failures <= 1 else min(30.0, 0.5 * 2.0 ** min(failures - 2, 10))


class Service:
    """Processes that live and die together, and are started again when they end."""

    kind: str
    module: str

    def __init__(self, name: str, settings: ServerSettings) -> None:
        self.name = name
        self.starts = 0
        self.has_served = False
        self._settings = settings
        self._processes: list[Process] = []
        self._dying: list[Process] = []
        self._failures = 0
        self._wait = self._loading = self._serving = 0.0  # seconds
        self._stopping = False

    @property
    def ready(self) -> bool:
        return bool(self._processes) and Report.READY in self._processes[0].reports

    @property
    def running(self) -> bool:
        return bool(self._processes or self._dying)

    def check(self, elapsed: float) -> None:
        for process in self._processes + self._dying:
            process.check(elapsed)
        self._dying = [process for process in self._dying if process.status is None]
        if self.ready:
            self.has_served = True
            self._serving += elapsed
        elif self._processes and self._is_loading():
            self._loading += elapsed
            if self._loading > (limit := self._settings.startup_timeout):
                self._processes[0].kill(f"not ready after {limit:g} s (--startup-timeout)")
        if ended := [process for process in self._processes if process.status is not None]:
            self._on_end(ended[0].name, ended[0].cause, drained=ended[0].status == 0)
        if not self._processes and not self._stopping:
            self._wait -= elapsed
            if self._wait <= 0 and self._may_start():
                self._start()

    def stop(self) -> None:
        """Let it drain, and do not start it again."""
        self._stopping = True
        if self.ready:
            self._processes[0].terminate()
        else:
            for process in self._processes:
                process.kill()

    def kill(self) -> None:
        self._stopping = True
        for process in self._processes + self._dying:
            process.kill()

    def _launches(self) -> Sequence[GatewayLaunch | WorkerLaunch]:
        raise NotImplementedError

    def _is_loading(self) -> bool:
        return True

    def _may_start(self) -> bool:
        return not self._dying  # they still hold their memory and their address

    def _start(self) -> None:
        self._loading = self._serving = 0.0
        try:
            for launch in self._launches():
                self._processes.append(Process(self.module, launch))
        except OSError as error:  # out of memory or files, which must not end the other services
            self._on_end(self.name, str(error))
        self.starts += 1

    def _on_end(self, name: str, cause: str, *, drained: bool = False) -> None:
        for process in self._processes:
            process.kill()
        self._dying += self._processes
        self._processes = []
        if self._stopping:
            return
        if not self.has_served:
            raise StartupError(f"{name} did not start: {cause}")
        if drained:
            self._failures, self._wait = 0, 0.0
            log.info("%s has drained; replacing it", self.name)
            return
        self._failures = 1 if self._serving >= _STEADY else self._failures + 1
        self._wait = back_off(self._failures)
        when = f"in {self._wait:g} s" if self._wait else "now"
        log.warning("%s: %s; restarting %s %s", name, cause, self.name, when)


class WorkerService(Service):
    """A worker's ranks on this machine."""

    kind = "worker"
    module = "trunkline.workers"

    def __init__(self, ranks: Sequence[WorkerLaunch]) -> None:
        super().__init__(f"worker-{ranks[0].index}", ranks[0].settings.server)
        self._ranks = ranks

    def _launches(self) -> Sequence[WorkerLaunch]:
        # A new group must not find the rendezvous of the last one.
        return [
            replace(rank, rendezvous=f"{rank.rendezvous}-{self.starts}") for rank in self._ranks
        ]


class GatewayService(Service):
    """A gateway and its socket, which outlives it so that connections wait for its replacement."""

    kind = "gateway"
    module = "trunkline.gateway"

    def __init__(self, launch: GatewayLaunch, port: Port) -> None:
        super().__init__(launch.name, launch.settings.server)
        self._launch = launch
        self._port = port
        self._listener: socket.socket | None = None
        self._down = 0.0  # seconds

    def check(self, elapsed: float) -> None:
        if self._has_reported(Report.LEAVING) and not self._stopping:
            log.info("%s is draining; replacing it", self.name)
            self._dying += self._processes
            self._processes = []
        super().check(elapsed)
        self._down = 0.0 if self._has_reported(Report.ALIVE) else self._down + elapsed
        if self._down > _HOLD_CONNECTIONS and not self._processes:
            self._close_listener()  # the kernel now deals connections among the other gateways

    def stop(self) -> None:
        self._close_listener()
        super().stop()

    def kill(self) -> None:
        self._close_listener()
        super().kill()

    def _launches(self) -> Sequence[GatewayLaunch]:
        self._listener = self._listener or self._port.listen()
        return [replace(self._launch, listener=self._listener.fileno())]

    def _is_loading(self) -> bool:
        return not self._has_reported(Report.ALIVE)  # after that it only waits for workers

    def _may_start(self) -> bool:
        return True

    def _has_reported(self, report: Report) -> bool:
        return any(report in process.reports for process in self._processes)

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None


class Supervisor:
    def __init__(self, services: Sequence[Service], drain_timeout: float) -> None:
        self._services = services
        self._drain_timeout = drain_timeout
        self._checked = time.monotonic()

    @property
    def ready(self) -> bool:
        return all(service.ready for service in self._services)

    @property
    def restarts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for service in self._services:
            counts[service.kind] += max(0, service.starts - 1)
        return counts

    def check(self) -> None:
        """Start what is not running. Raises `StartupError` if one ends before it has served."""
        now = time.monotonic()
        # If the whole machine was frozen, that time is no child's fault.
        elapsed, self._checked = min(now - self._checked, 1.0), now
        for service in self._services:
            service.check(elapsed)

    def drain(self, hurry: Callable[[], bool]) -> None:
        """Stop the gateways, and then the workers, which their last requests still need."""
        deadline = time.monotonic() + self._drain_timeout
        for kind in (GatewayService.kind, WorkerService.kind):
            tier = [service for service in self._services if service.kind == kind]
            for service in tier:
                service.stop()
            self._await_end(tier, max(deadline, time.monotonic()) + EXIT_GRACE, hurry)

    def kill(self) -> None:
        for service in self._services:
            service.kill()
        self._await_end(self._services, time.monotonic() + 10, lambda: False)

    def _await_end(
        self, services: Sequence[Service], deadline: float, hurry: Callable[[], bool]
    ) -> None:
        while any(service.running for service in services):
            if hurry() or time.monotonic() > deadline:
                return
            time.sleep(TICK)
            self.check()
