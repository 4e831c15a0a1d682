"""A running request: the one stream of events from all of its choices."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from gateway.errors import ApiError
from gateway.events import Ended, Event, Usage
from gateway.output.choice import Choice
from gateway.request import Request
from shared.metrics import GatewayMetrics, Generated, Outcome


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
    ) -> None:
        self.request = request
        self.usage = Usage()
        self.choices: list[Choice] = []
        self.events: list[Event] = []  # not yet taken
        self.chores: list[Callable[[], None]] = []
        self.done = False  # every choice has ended, and its events have been taken
        self.aborted = False
        self.driver: asyncio.Task[None] | None = None  # in place of choices, it adds the events
        self._metrics = metrics
        self._on_over = on_over
        self._loop = asyncio.get_running_loop()
        self._arrival = time.monotonic()
        self._first_token: float | None = None
        self._unaccepted = self._unended = len(request.prompts) * request.options.n
        self._over = False
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._wants_events = False
        self._deadline = self._loop.call_later(timeout, self._expire, timeout) if timeout else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        """Everything since the last batch. Raises `ApiError` after the events that preceded it."""
        self._wants_events = True
        while not self.events:
            if self._over:
                self.check()
                raise StopAsyncIteration
            await self._change()
        while self.chores:
            await asyncio.to_thread(self.chores.pop())
        events, self.events = self.events, []
        self.done = not self._unended
        return events

    async def rest(self) -> list[Event]:
        """Every remaining event, without waking for each token."""
        self._wants_events = False
        while not self._over:
            await self._change()
        self.check()
        return await anext(self, [])

    async def acceptance(self) -> None:
        """Wait until workers have taken every choice, so that a refusal gets its own status."""
        while self._unaccepted and not self._over:
            await self._change()
        self.check()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def abort(self) -> None:
        """End every choice where it stands, with the reason "abort"."""
        self.aborted = True
        for choice in self.choices:
            choice.end("abort")
        if self.driver is not None and not self._over:
            self.choice_ended(Ended(0, "abort"))

    def close(self) -> None:
        """Free whatever the workers still hold for this request."""
        self._finish("abort")
        self.choices = []  # they point back here, and a cycle would wait for the collector

    def choice_accepted(self) -> None:
        self._unaccepted -= 1
        if not self._unaccepted:
            self._wake()

    def choice_ended(self, ended: Ended) -> None:
        self.events.append(ended)
        self._unended -= 1
        if not self._unended:
            self._finish("stop" if ended.reason == "tool_calls" else ended.reason)

    def fail(self, error: ApiError) -> None:
        if not self._over:
            self._error = error
            self._finish("error")

    def flush(self) -> None:
        if self._first_token is None:
            self._note_first_token()
        if self._wants_events and self.events:
            self._wake()

    def _change(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _note_first_token(self) -> None:
        if self.usage.completion_tokens and self.driver is None:
            self._first_token = time.monotonic() - self._arrival
            self._metrics.first_token(self._first_token)

    def _expire(self, timeout: float) -> None:
        message = f"The request did not finish within its deadline of {timeout:g} seconds."
        self.fail(ApiError(message, status=408, code="request_timeout"))

    def _finish(self, outcome: Outcome) -> None:
        if self._over:
            return
        self._over = True
        for choice in self.choices:
            choice.drop()
        if self.driver is not None:
            self.driver.cancel()
        if self._deadline is not None:
            self._deadline.cancel()
        self.flush()
        self._wake()
        self._on_over(self)
        refused = outcome == "error" and self._unaccepted  # its HTTP status counts it
        if self.choices and not refused:
            usage = self.usage
            self._metrics.generated(
                Generated(
                    self.request.caller.request_id,
                    outcome,
                    usage.prompt_tokens,
                    usage.cached_tokens,
                    usage.completion_tokens,
                    time.monotonic() - self._arrival,
                    self._first_token,
                    len(self.choices),
                )
            )
