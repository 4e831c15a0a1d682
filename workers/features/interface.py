"""What the engine offers to a part that takes a hand in requests: grammars, adapters, caches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from trunkline.protocol.wire import Load, Refusal
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler, Step

Released: TypeAlias = tuple[Request, str | None]  # with the reason, if it is to be refused


class Feature:
    """A subclass overrides what it needs. Rank 0's step loop makes every call; none may block."""

    # Ends the loop's idle wait, from any thread. Set before the loop runs.
    wake: Callable[[], None] = staticmethod(lambda: None)
    refusal = Refusal.INVALID  # of the requests that `poll` refuses

    @property
    def busy(self) -> bool:
        """Whether to keep polling with no request at hand. If not, it holds no page for itself."""
        return False

    @property
    def needs_positions(self) -> bool:
        """Whether the next plan must have no slack, and so must wait for the drafts in flight."""
        return False

    def start(self, scheduler: Scheduler) -> None:
        """Before any other call."""

    def holds(self, request: Request) -> bool:
        """Whether a new request must wait, neither accepted nor queued, until `poll` returns it."""
        return False

    def poll(self) -> Sequence[Released]:
        """Each turn of the loop, before a step is planned."""
        return ()

    def restoring(self, request: Request) -> bool:
        """Whether the first of the queue, which could take a row, should wait for pages to come."""
        return False

    def prepare(self, step: Step) -> None:
        """Between the planning of a step and its launch."""

    def drop(self, request: Request) -> None:
        """A request has ended, whether or not this feature has seen it."""

    def flush(self) -> None:
        """Forget what is cached."""

    def report(self, load: Load) -> None:
        """Fill in its own counters."""

    def close(self) -> None:
        """The worker is exiting."""
