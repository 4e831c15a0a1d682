"""The requests that features hold back. Each passes them in turn, on its way to the queue."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trunkline.protocol.wire import Refused
from trunkline.workers.features.interface import Feature
from trunkline.workers.scheduler.request import Request


class PendingRequests:
    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self._held: set[Request] = set()

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    def over_share(self, request: Request, limit: int) -> bool:
        """Past `limit` there is still room for a tenant under its share, up to twice that."""
        if len(self._held) <= limit:
            return False
        tenants = Counter(each.job.tenant for each in self._held)
        return len(self._held) > 2 * limit or tenants[request.job.tenant] * len(tenants) > limit

    def holds(self, request: Request, first: int = 0) -> bool:
        """Show `request` to the features from `first` on, until one holds it."""
        for feature in self._features[first:]:
            if feature.holds(request):
                self._held.add(request)
                return True
        return False

    def remove(self, request: Request) -> bool:
        """Whether it was here."""
        held = request in self._held
        self._held.discard(request)
        return held

    def released(self) -> Iterator[tuple[Request, Refused | None]]:
        """Those that have passed the last feature, or that one refuses."""
        for index, feature in enumerate(self._features):
            for request, error in feature.poll():
                if self.remove(request) and (error or not self.holds(request, index + 1)):
                    refused = Refused(request.number, feature.refusal, error) if error else None
                    yield request, refused
