"""The requests in flight on one worker, and the delivery of its output to their listeners."""

import logging
import time
from collections.abc import Callable

from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.request_state import RequestState
from trunkline.protocol.wire import Finish, Output, Refused

# A moved request has its count of crashes reset after this many tokens. One would not do: a
# worker's last outputs die with it, so the next repeats a step or two before it meets the fault.
PROOF_TOKENS = 4

log = logging.getLogger(__name__)


class TokenCount:
    """Requests with the lengths that they had when added, and the sum of those."""

    def __init__(self) -> None:
        self.lengths: dict[RequestState, int] = {}
        self.tokens = 0

    def add(self, request: RequestState) -> None:
        self.discard(request)
        self.lengths[request] = length = request.length
        self.tokens += length

    def discard(self, request: RequestState) -> None:
        self.tokens -= self.lengths.pop(request, 0)


class InflightRequests:
    def __init__(
        self,
        on_refused: Callable[[RequestState, Refused], None],
        on_prefilled: Callable[[RequestState], None],
    ) -> None:
        self._on_refused = on_refused
        self._on_prefilled = on_prefilled
        self.requests: dict[int, RequestState] = {}  # by the number of the attempt
        self.unanswered = TokenCount()  # those that no load report counts yet
        self.replaying = TokenCount()  # resumed ones that have not produced a token here yet
        self._unproven: dict[RequestState, int] = {}  # the length at which each is cleared

    def add(self, request: RequestState) -> None:
        self.requests[request.number] = request
        request.reported = "queued"
        self.unanswered.add(request)
        # A new one waits in the queue, and would hold up replay. A KV transfer is no replay.
        if request.accepted and not request.pages_from:
            self.replaying.add(request)
        if request.crashes:
            self._unproven[request] = request.length + PROOF_TOKENS

    def remove(self, request: RequestState) -> None:
        request.withdraw, request.reported = None, "held"
        del self.requests[request.number]
        self.unanswered.discard(request)
        self.replaying.discard(request)
        self._unproven.pop(request, None)

    def deliver(self, output: Output) -> None:
        """A number that is not in flight was aborted or moved, and its output is dropped."""
        touched: dict[RequestState, None] = {}
        starts = output.accepted or output.refused or output.admitted
        if starts or output.cached_tokens or output.prompt_logprobs:
            self._deliver_starts(output, touched)

        find = self.requests.get
        for number, routes in output.routes.items():
            if (request := find(number)) is not None:
                request.routes += routes.ids
                request.routes_from = routes.end
        logprobs = output.logprobs
        numbers, tokens = memoryview(output.numbers).cast("q"), memoryview(output.tokens).cast("i")
        for index, (number, token) in enumerate(zip(numbers, tokens, strict=True)):
            if (request := find(number)) is not None:
                request.generated.append(token)
                touched[request] = None
                try:
                    request.listener.token(token, logprobs.get(index) if logprobs else None)
                except Exception:
                    _blame_listener(request)

        for finished in output.finished:
            if (request := find(finished.number)) is not None:
                self.remove(request)
                if finished.reason == Finish.ERROR:
                    status, code = (422, "grammar_failed") if finished.of_grammar else (500, None)
                    message = finished.message or "Generation failed."
                    request.end(ApiError(message, status=status, code=code))
                    touched.pop(request, None)
                    continue
                if request.prefilling and finished.reason == Finish.LENGTH:
                    self._on_prefilled(request)
                    continue
                request.ended = True
                request.vectors = output.vectors.get(finished.number, b"")
                touched[request] = None
                try:
                    request.listener.finished(finished.reason, request.cached_tokens)
                except Exception:
                    _blame_listener(request)

        for request in touched:
            try:
                request.listener.flush()
            except Exception:
                _blame_listener(request)
        if self.replaying.tokens or self._unproven:
            self._note_progress()

    def _deliver_starts(self, output: Output, touched: dict[RequestState, None]) -> None:
        find = self.requests.get
        for number in output.accepted:
            if (request := find(number)) is None:
                continue
            self.unanswered.discard(request)
            request.refused_by = ()
            if not request.accepted:
                request.accepted = True
                touched[request] = None
                try:
                    request.listener.accepted()
                except Exception:
                    _blame_listener(request)
        for refused in output.refused:
            if (request := find(refused.number)) is not None:
                self.remove(request)
                self._on_refused(request, refused)
        for number, seconds_ago in output.admitted.items():
            if (request := find(number)) is not None:
                request.preemptions += request.reported == "running"  # it is back in a row
                request.reported = "running"
                request.admitted_at = request.admitted_at or time.monotonic() - seconds_ago
        for number, count in output.cached_tokens.items():
            # A resumed request also hits pages of its own answer, which the client never sent.
            if (request := find(number)) is not None and not request.generated:
                request.cached_tokens = count
        for number, logprobs in output.prompt_logprobs.items():
            if (request := find(number)) is not None and not request.prompt_scored:
                request.prompt_scored = True
                touched[request] = None
                try:
                    request.listener.prompt_logprobs(logprobs)
                except Exception:
                    _blame_listener(request)

    def _note_progress(self) -> None:
        for request in [r for r, length in self.replaying.lengths.items() if r.length > length]:
            self.replaying.discard(request)
        for request in [r for r, length in self._unproven.items() if r.length >= length]:
            del self._unproven[request]
            request.crashes = 0


def _blame_listener(request: RequestState) -> None:
    """One request's fault must not cost its neighbours the rest of the output."""
    log.exception("A request's listener failed")
    request.end(ApiError("The gateway failed while writing this answer.", status=500))
