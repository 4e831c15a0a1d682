"""Holds requests back while the worker is paused, as its weights may change meanwhile."""

from collections.abc import Sequence

from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.scheduler.request import Request


class Gate(Feature):
    """It must come first, so that no other feature knows of a request that it holds."""

    def __init__(self) -> None:
        self.closed = False
        self.weights = b""
        self.held: dict[Request, None] = {}  # in order

    def holds(self, request: Request) -> bool:
        if self.closed:
            self.held[request] = None
        return self.closed

    def poll(self) -> Sequence[Released]:
        if self.closed or not self.held:
            return ()
        held, self.held = self.held, {}
        for request in held:
            request.weights = self.weights
        return [(request, None) for request in held]

    def drop(self, request: Request) -> None:
        self.held.pop(request, None)
