"""A running request: the one stream of events from all of its choices."""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Ended, Event, Logprobs, Usage
from trunkline.gateway.output.choice import Choice
from trunkline.gateway.output.stops import StopStrings
from trunkline.gateway.pool.request_state import Stage
from trunkline.gateway.request import Options, Request
from trunkline.shared.metrics import GatewayMetrics, Generated, Outcome

_BATCH_ENTRIES = 8192  # events and their logprobs; encoding them holds the loop for some 20 ms
# What Python's objects take. A logprob's figure includes its part of the reply.
_CHOICE_BYTES, _PROMPT_TOKEN_BYTES, _TOKEN_BYTES, _EVENT_BYTES, _LOGPROB_BYTES = (
    2048,
    4,
    48,
    96,
    192,
)

_RETURNED_ID_BYTES = 16
_ROUTE_BYTES = 16  # of an expert's id: as it came, and in base64 in the reply


class Generation:
    """Iterate it for batches of events, from one task, and close it (or use it in `with`).

    `usage.prompt_tokens` holds from the start. The other counts are final once `done`.
    """

    def __init__(
        self,
        request: Request,
        timeout: float | None,
        metrics: GatewayMetrics,
        on_over: Callable[["Generation"], None],
        on_close: Callable[["Generation"], None] = lambda _: None,
    ) -> None:
        self.request = request
        self.usage = Usage()
        self.choices: list[Choice] = []
        self.events: list[Event] = []  # not yet taken
        self.deferred: list[Callable[[], None]] = []
        self.stop_strings = StopStrings(request.options.stop) if request.options.stop else None
        self.route_shape: tuple[int, int] | None = None  # layers and top_k, if routes are wanted
        self.over = False  # it has ended or failed, though events may be left to take
        self.done = False  # every choice has ended, and its events have been taken
        self.aborted = False
        self.streamed = False  # its reader keeps nothing of the events that it has taken
        self.driver: asyncio.Task[None] | None = None  # in place of choices, it adds the events
        self._metrics = metrics
        self._on_over = on_over
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._arrival = time.monotonic()
        self._first_token: float | None = None
        self._per_token = False
        self._last_token, self._counted = 0.0, 0
        self._unaccepted = self._unended = len(request.prompts) * request.options.n
        self._unscored = len(request.prompts) if request.options.reads_prompt else 0
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._most = sys.maxsize  # events in a batch
        self._unframed: dict[int, int] = {}  # prompt lengths, by choice, until its first frame
        self._behind = False
        self._wanted = 1  # events, for which a reader is woken
        self._timeout = timeout
        self._deadline = None
        if timeout:
            self._deadline = self._loop.call_later(timeout - request.age, self._expire, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        """Everything since the last batch. Raises `ApiError` after the events that preceded it."""
        if self._behind:
            await asyncio.sleep(0)  # a backlog takes turns with other streams
        while len(self.events) < self._wanted and not self.over:
            await self._change()
        if not self.events:
            self.check()
            raise StopAsyncIteration
        while self.deferred:
            await asyncio.to_thread(self.deferred.pop())
        count = self._next_batch()
        self._behind = len(self.events) > count
        if not self._behind:
            return self.take()
        batch = self.events[:count]
        del self.events[:count]
        return batch

    def in_batches(self, *, whole: bool = False) -> Self:
        """Have a backlog come in parts. With `whole`, only the last part may be smaller."""
        options = self.request.options
        self._most = max(_BATCH_ENTRIES // (_entries(options) or 1), 1)
        if options.prompt_logprobs:
            self._unframed = {choice.index: len(choice.prompt) for choice in self.choices}
        self._wanted = self._most if whole else 1
        return self

    def take(self) -> list[Event]:
        """The next batch as it is now, perhaps empty. Not for a prompt's logprobs."""
        events, self.events = self.events, []
        self.done = not self._unended
        return events

    async def rest(self) -> list[Event]:
        """Every remaining event, without waking for each token."""
        self._wanted = sys.maxsize
        return [event async for events in self for event in events]

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """Let its deadline interrupt slow work that comes before its choices."""
        spent = self.request.age + time.monotonic() - self._arrival
        try:
            async with asyncio.timeout(self._timeout and self._timeout - spent):
                yield
        except TimeoutError:
            self._expire(self._timeout or 0)
            self.check()
            raise

    async def acceptance(self) -> None:
        """Wait until workers have taken every choice, so that a refusal gets its own status."""
        while self._unaccepted and not self.over:
            await self._change()
        self.check()

    async def scoring(self) -> None:
        """Wait until every prompt has its logprobs and routed experts, if they were asked for."""
        while self._unscored and not self.over:
            await self._change()

    @property
    def refused(self) -> bool:
        """It failed before workers had taken it, so its HTTP status says why."""
        return self._error is not None and self._unaccepted > 0

    @property
    def held_bytes(self) -> int:
        """An estimate."""
        usage, options = self.usage, self.request.options
        event = _EVENT_BYTES + _LOGPROB_BYTES * _entries(options)
        choices = len(self.request.prompts) * options.n
        size = choices * _CHOICE_BYTES + usage.prompt_tokens * _PROMPT_TOKEN_BYTES
        size += usage.completion_tokens * _TOKEN_BYTES
        if options.prompt_logprobs:
            size += usage.prompt_tokens * options.n * event
        if options.returns_ids:
            size += usage.prompt_tokens * options.n * _RETURNED_ID_BYTES
        if self.route_shape:
            skipped = len(self.request.prompts) * (options.routes_from or 0)
            routed = max(usage.prompt_tokens - skipped, 0) * options.n + usage.completion_tokens
            size += routed * math.prod(self.route_shape) * _ROUTE_BYTES
        unread = usage.completion_tokens
        if self.streamed:
            unread = min(unread, len(self.events))
        return size + unread * event

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def abort(self) -> None:
        """End every choice where it stands, with the reason "abort"."""
        self.aborted = True
        for choice in self.choices:
            choice.end("abort")
        if self.driver is not None and not self.over:
            self.choice_ended(Ended(0, "abort"))

    def close(self) -> None:
        """Free whatever the workers still hold for this request."""
        self._finish("abort")
        self.choices = []  # they point back here, and a cycle would wait for the collector
        self._on_close(self)

    def choice_accepted(self) -> None:
        self._unaccepted -= 1
        if not self._unaccepted:
            self._wake()

    def prompt_scored(self) -> None:
        self._unscored -= 1
        self._wake()

    def choice_ended(self, ended: Ended) -> None:
        self.events.append(ended)
        self._unended -= 1
        if not self._unended:
            self._finish("stop" if ended.reason == "tool_calls" else ended.reason)

    def fail(self, error: ApiError) -> None:
        if not self.over:
            self._error = error
            if receipt := self.request.caller.receipt:  # a stream's status is 200 all the same
                receipt.error = error.message
            self._finish("error")

    def discard(self, error: ApiError) -> None:
        self.events.clear()
        self.fail(error)

    def flush(self) -> None:
        if self._first_token is None:
            self._note_first_token()
        elif self._per_token:
            self._note_gap()
        if len(self.events) >= self._wanted:
            self._wake()

    def stages(self) -> list[Stage]:
        """For each choice that has not ended: "held" here, "queued" in a worker, or "running"."""
        if not self.choices:  # its prompts are being prepared, or a driver's turns count for it
            return [] if self.driver else ["held"] * self._unended
        sent = [choice.state.stage for choice in self.choices if choice.state]
        return sent + ["held"] * (self._unended - len(sent))

    def _next_batch(self) -> int:
        """How many events it may have. A choice's first frame holds its whole prompt's logprobs."""
        tokens = 0
        for count, event in enumerate(self.events[: self._most] if self._unframed else (), 1):
            if not isinstance(event, Logprobs):
                tokens += self._unframed.pop(event.choice, 0)
                if tokens >= self._most:
                    return count
        return self._most

    def _change(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _note_first_token(self) -> None:
        usage = self.usage
        if usage.completion_tokens and self.driver is None and not self.request.caller.probe:
            self._last_token, self._counted = time.monotonic(), usage.completion_tokens
            self._first_token = self._last_token - self._arrival
            self._per_token = self._metrics.per_token
            self._metrics.first_token(self._first_token, usage.prompt_tokens, self._counted)

    def _note_gap(self) -> None:
        """Choices advance side by side. Tokens beyond one each are drafts, which share the gap."""
        if tokens := self.usage.completion_tokens - self._counted:
            now = time.monotonic()
            share = min(1.0, (self._unended or 1) / tokens)
            self._metrics.streamed(tokens, (now - self._last_token) * share)
            self._last_token = now
            self._counted += tokens

    def _expire(self, timeout: float) -> None:
        message = f"The request did not finish within its deadline of {timeout:g} seconds."
        self.fail(ApiError(message, status=408, code="request_timeout"))

    def _finish(self, outcome: Outcome) -> None:
        if self.over:
            return
        self.over = True
        for choice in self.choices:
            choice.drop()
        if self.driver is not None:
            self.driver.cancel()
        if self._deadline is not None:
            self._deadline.cancel()
        self.flush()
        self._wake()
        self._on_over(self)
        if self.choices and not self.refused and not self.request.caller.probe:
            self._report(outcome)

    def _report(self, outcome: Outcome) -> None:
        usage, caller = self.usage, self.request.caller
        admitted = min(filter(None, (choice.admitted_at for choice in self.choices)), default=None)
        self._metrics.generated(
            Generated(
                caller.request_id,
                outcome,
                usage.prompt_tokens,
                usage.cached_tokens,
                usage.completion_tokens,
                time.monotonic() - self._arrival,
                self._first_token,
                admitted and admitted - self._arrival,
                [(len(choice.prompt), len(choice.ids)) for choice in self.choices],
                sum(choice.preemptions for choice in self.choices),
            )
        )
        if receipt := caller.receipt:  # a tool loop has several generations
            receipt.prompt_tokens = (receipt.prompt_tokens or 0) + usage.prompt_tokens
            receipt.cached_tokens = (receipt.cached_tokens or 0) + usage.cached_tokens
            receipt.output_tokens = (receipt.output_tokens or 0) + usage.completion_tokens
            receipt.outcome = outcome


def _entries(options: Options) -> int:
    """The most logprobs of one token."""
    if options.logprobs is None and not options.prompt_logprobs:
        return 0
    alternatives = max(options.logprobs or 0, options.prompt_top_logprobs or 0)
    return 1 + alternatives + len(options.scored_ids) // 4
