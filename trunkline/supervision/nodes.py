"""Keeps a worker that spans machines running. Node 0 decides when all ranks start and end."""

import logging
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.transport.addresses import Address, family_of
from trunkline.supervision.meeting import (
    Attempt,
    Client,
    Orders,
    Server,
    Status,
    address_toward,
    difference,
    terms_of,
)
from trunkline.supervision.roles import NodesError
from trunkline.supervision.supervisor import WorkerService

_BEAT = 0.25  # seconds between messages
_LAST_WORDS = 0.5  # seconds for another node to say why a start failed
_HINT = "need the same --dist-init-addr and --worker-secret-key, and no firewall between them"

log = logging.getLogger(__name__)


@dataclass
class _Member:
    route: bytes
    host: str
    status: Status
    silence: float = 0.0  # seconds


class FirstNode(WorkerService):
    """Node 0's ranks."""

    def __init__(self, ranks: Sequence[WorkerLaunch], server: Server) -> None:
        super().__init__(ranks)
        settings = ranks[0].settings
        self._server = server
        self._terms = terms_of(settings)
        self._others = set(range(1, settings.nodes.nnodes))
        self._patience = settings.pool.heartbeat_timeout
        self._members: dict[int, _Member] = {}
        self._orders = Orders()
        self._listener: socket.socket | None = None
        self._awaited: set[int] = set()
        self._last_refusal = ""
        self._waited = self._unsent = 0.0  # seconds
        self._draining = False
        if not (server.keyed or server.address.local):
            log.warning(
                "Whoever reaches %s can join this worker as a node; to prevent that, give every "
                "node one --worker-secret-key",
                server.address,
            )

    def check(self, elapsed: float) -> None:
        self._hear()
        for node, member in list(self._members.items()):
            member.silence += elapsed
            if member.silence > self._patience:
                self._lose(node, f"it was silent for {self._patience:g} s (--heartbeat-timeout)")
            elif member.status.leaving and self._processes and not self._draining:
                self._draining = True
                if self.ready:
                    self._processes[0].terminate()
                else:
                    self._on_end(f"node {node}", "it was stopped")
        super().check(elapsed)
        self._await_nodes(elapsed)
        self._unsent += elapsed
        if self._unsent >= _BEAT:
            self._tell()

    def _hear(self) -> None:
        for route, host, status in self._server.receive():
            node, known = status.node, self._members.get(status.node)
            if known and known.route != route:
                if known.silence < self._patience / 2 and self._server.send(
                    known.route, self._orders
                ):
                    twice = f"Two nodes have --node-rank {node}; give each its own."
                    self._refuse(route, twice)
                    continue
                self._lose(node, "its supervisor has started again")
            if refusal := difference(self._terms, status):
                self._refuse(route, refusal)
            elif node in self._others:
                self._members[node] = _Member(route, host, status)
                attempt = self._orders.attempt
                if attempt and status.attempt == attempt.token and status.ended:
                    self._on_end(f"node {node}", status.ended, drained=status.drained)

    def _refuse(self, route: bytes, refusal: str) -> None:
        """A worker that has had all of its nodes outlives one that is started wrongly."""
        self._server.send(route, Orders(refusal=refusal))
        if not self.starts:
            for member in self._members.values():
                self._server.send(member.route, Orders(refusal=refusal))
            raise NodesError(refusal)
        if refusal != self._last_refusal:
            self._last_refusal = refusal
            log.warning("Refused a node: %s", refusal)

    def _lose(self, node: int, cause: str) -> None:
        del self._members[node]
        if self._processes:
            self._on_end(f"node {node}", cause)

    def _tell(self) -> None:
        self._unsent, self._orders.ready = 0.0, self.ready
        for node, member in list(self._members.items()):
            if not self._server.send(member.route, self._orders):
                self._lose(node, "its supervisor has ended")

    def _await_nodes(self, elapsed: float) -> None:
        missing = set() if self._stopping else self._others - self._members.keys()
        nodes = f"node{'s' * (len(missing) > 1)} {', '.join(map(str, sorted(missing)))}"
        if missing and missing != self._awaited:
            log.info("Waiting at %s for %s", self._server.address, nodes)
        self._awaited, self._waited = missing, self._waited + elapsed if missing else 0.0
        if not self.has_served and self._waited > (limit := self._settings.startup_timeout):
            raise NodesError(
                f"No word from {nodes} after {limit:g} s (--startup-timeout). All nodes {_HINT}."
            )

    def _may_start(self) -> bool:
        staying = {node for node, member in self._members.items() if not member.status.leaving}
        return staying == self._others and super()._may_start()

    def _launches(self) -> Sequence[WorkerLaunch]:
        # Another node may be on this machine, and a third not.
        hosts = [address_toward(member.host) for member in self._members.values()]
        host = min(hosts, key=lambda each: Address("tcp", each).local)
        self._listener = socket.create_server((host, 0), family=family_of(host), backlog=4096)
        first, port = self._ranks[0], self._listener.getsockname()[1]
        keys = first.settings.pool.worker_secret_key, first.settings.pool.gateway_public_keys
        attempt = Attempt(secrets.token_bytes(16), host, port, first.endpoint, *keys)
        self._orders, self._draining = Orders(attempt), False
        first, *others = (_in_attempt(rank, attempt, host) for rank in self._ranks)
        return [msgspec.structs.replace(first, listener=self._listener.fileno()), *others]

    def _start(self) -> None:
        super()._start()
        if self._listener:  # rank 0 has it now
            self._listener.close()
        self._tell()

    def _on_end(self, name: str, cause: str, *, drained: bool = False) -> None:
        attempt = self._orders.attempt
        self._orders = Orders(ended=f"{name}: {cause}", drained=drained)
        try:
            super()._on_end(name, cause, drained=drained)
        except StartupError as error:  # perhaps only because a rank elsewhere had ended
            self._orders.failed = True
            self._tell()
            time.sleep(_LAST_WORDS)
            others = {
                f" On node {status.node}, {status.ended}"
                for _, _, status in self._server.receive()
                if attempt and status.attempt == attempt.token and status.ended
                if not status.ended.endswith(cause)
            }
            raise StartupError("".join([str(error), *sorted(others)])) from None


class OtherNode(WorkerService):
    """The ranks of any node but 0. It outlives node 0, and waits for that to come back."""

    def __init__(self, ranks: Sequence[WorkerLaunch], client: Client) -> None:
        super().__init__(ranks)
        settings = ranks[0].settings
        self._client = client
        self._patience = settings.pool.heartbeat_timeout
        self._status = Status(settings.nodes.node_rank, terms_of(settings))
        self._orders = Orders()
        self._silence = self._waited = self._unsent = 0.0  # seconds
        log.info("Waiting for node 0 at %s", client.address)

    @property
    def ready(self) -> bool:
        return bool(self._processes) and self._orders.ready

    def check(self, elapsed: float) -> None:
        self._silence += elapsed
        self._waited += elapsed
        for process in self._processes:  # first, for `_obey`
            process.check(0.0)
        for orders in self._client.receive():
            self._silence = self._waited = 0.0
            self._obey(orders)
        if self._silence > self._patience:
            self._silence = 0.0
            self._client.reconnect()
            self._obey(Orders(ended=f"it was silent for {self._patience:g} s"))
        if not self.has_served and self._waited > (limit := self._settings.startup_timeout):
            raise NodesError(
                f"No word from node 0 at {self._client.address} after {limit:g} s "
                f"(--startup-timeout). All nodes {_HINT}."
            )
        super().check(elapsed)
        self._wait = 0.0  # node 0 backs off for all
        self._unsent += elapsed
        if self._unsent >= _BEAT:
            self._tell()

    def stop(self) -> None:
        """Node 0 drains the worker, and then dismisses these ranks."""
        self._stopping = self._status.leaving = True
        self._tell()
        if not self.ready:
            self.kill()

    def _obey(self, orders: Orders) -> None:
        if orders.refusal:
            raise NodesError(orders.refusal)
        self._orders = orders
        current = orders.attempt and orders.attempt.token == self._status.attempt
        if any(process.status is not None for process in self._processes):
            return  # that rank's own cause says more
        if (self._processes and not current) or (orders.failed and not self.has_served):
            cause = orders.ended or "it has started again"
            self._on_end("node 0", cause, drained=orders.drained)

    def _tell(self) -> None:
        self._unsent = 0.0
        self._client.send(self._status)

    def _may_start(self) -> bool:
        attempt = self._orders.attempt
        return bool(attempt and attempt.token != self._status.attempt) and super()._may_start()

    def _is_loading(self) -> bool:
        return False  # node 0 keeps the time

    def _launches(self) -> Sequence[WorkerLaunch]:
        attempt = self._orders.attempt
        assert attempt
        self._status.attempt, self._status.ended = attempt.token, ""
        return [_in_attempt(rank, attempt, address_toward(attempt.host)) for rank in self._ranks]

    def _on_end(self, name: str, cause: str, *, drained: bool = False) -> None:
        self._status.ended, self._status.drained = f"{name}: {cause}", drained
        self._failures = 0
        self._tell()
        super()._on_end(name, cause, drained=drained)


def _in_attempt(rank: WorkerLaunch, attempt: Attempt, host: str) -> WorkerLaunch:
    pool = replace(
        rank.settings.pool,
        worker_secret_key=attempt.worker_secret_key,
        gateway_public_keys=attempt.gateway_public_keys,
    )
    return msgspec.structs.replace(
        rank,
        settings=replace(rank.settings, pool=pool),
        endpoint=attempt.endpoint,
        rendezvous=str(Address("tcp", attempt.host, attempt.port)),
        host=host,
        token=attempt.token,
    )
