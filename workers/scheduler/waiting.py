"""The requests that wait for a row: fair among tenants, by priority and arrival within one."""

import bisect
from collections.abc import Container
from dataclasses import dataclass, field

from trunkline.workers.scheduler.request import Request

ANSWER_CHARGE = 256  # an answer's length is unknown at admission; count this many tokens


@dataclass(slots=True)
class _Tenant:
    served: int  # tokens admitted, on a scale shared by all tenants
    tokens: int = 0
    requests: list[Request] = field(default_factory=list)  # those that are ready come first


def _is_new(request: Request) -> bool:
    """A preempted or resumed request, whose client is mid-answer, goes before any new one."""
    return request.cached_tokens is None and not request.job.resumed


def _rank(request: Request) -> tuple[bool, bool, int, int]:
    return not request.ready, _is_new(request), request.job.priority, request.key


def _turn(tenant: _Tenant) -> tuple[bool, bool, int]:
    first = tenant.requests[0]
    return first.job.batch, _is_new(first), tenant.served


class WaitingQueue:
    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._tenants: dict[str, _Tenant] = {}
        self._now = 0  # what the tenant last admitted had been served
        self.requests = 0
        self.tokens = 0

    def has_room(self, request: Request, free_rows: int) -> bool:
        """A full queue still takes a tenant that is under its share, up to twice the limits."""
        if request.job.resumed or (self.requests == 0 and free_rows):
            return True
        limit = self._max_requests + free_rows
        requests, tokens = self.requests + 1, self.tokens + len(request.tokens)
        if requests <= limit and tokens <= self._max_tokens:
            return True
        name = request.job.tenant
        tenant = self._tenants.get(name) or _Tenant(0)
        others = sum(1 for key, other in self._tenants.items() if other.requests and key != name)
        return (
            others > 0
            and requests <= 2 * limit
            and tokens <= 2 * self._max_tokens
            and len(tenant.requests) * (others + 1) < limit
            and (tenant.tokens + len(request.tokens)) * (others + 1) <= self._max_tokens
        )

    def add(self, request: Request) -> None:
        tenant = self._tenants.get(request.job.tenant)
        if tenant is None:
            tenant = self._tenants[request.job.tenant] = _Tenant(self._now)
        elif not tenant.requests:
            tenant.served = max(tenant.served, self._now)  # idle time earns no credit
        if tenant.requests and _rank(request) < _rank(tenant.requests[-1]):
            bisect.insort(tenant.requests, request, key=_rank)
        else:
            tenant.requests.append(request)
        self._count(tenant, request, 1)

    def set_ready(self, request: Request, ready: bool) -> None:
        requests = self._tenants[request.job.tenant].requests
        requests.remove(request)
        request.ready = ready
        bisect.insort(requests, request, key=_rank)

    def unready(self) -> list[list[Request]]:
        """Each tenant's that are not ready, in order, and the tenants in that of their turns."""
        tenants = sorted((each for each in self._tenants.values() if each.requests), key=_turn)
        queues = (tenant.requests for tenant in tenants)
        return [queue[bisect.bisect(queue, False, key=lambda r: not r.ready) :] for queue in queues]

    def heads(self) -> list[Request]:
        """Each tenant's next request, in the order of their turns."""
        waiting = (t for t in self._tenants.values() if t.requests and t.requests[0].ready)
        return [tenant.requests[0] for tenant in sorted(waiting, key=_turn)]

    def first(self, but: Container[str]) -> Request | None:
        """The request whose turn it is, passing over some tenants."""
        waiting = [
            tenant
            for name, tenant in self._tenants.items()
            if tenant.requests and tenant.requests[0].ready and name not in but
        ]
        if len(waiting) > 1:
            return min(waiting, key=_turn).requests[0]
        return waiting[0].requests[0] if waiting else None

    def admit(self, request: Request, new_tokens: int) -> None:
        """Remove `request`, and charge its tenant for the tokens that it will compute."""
        tenant = self._tenants[request.job.tenant]
        self._now = tenant.served
        tenant.served += new_tokens + ANSWER_CHARGE
        self.remove(request)

    def remove(self, request: Request) -> None:
        tenant = self._tenants[request.job.tenant]
        tenant.requests.remove(request)
        self._count(tenant, request, -1)
        if self.requests == 0:
            self._tenants.clear()

    def _count(self, tenant: _Tenant, request: Request, sign: int) -> None:
        self.requests += sign
        self.tokens += sign * len(request.tokens)
        tenant.tokens += sign * len(request.tokens)
