"""Holds generations to their key's rates and to its share of memory, as they start and grow.

Growth is reviewed a few times a second, so that a token pays nothing for it.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Usage
from trunkline.gateway.limits.budget import Budget, Holding
from trunkline.gateway.limits.rates import KeyRates
from trunkline.gateway.pool.request_state import Stage
from trunkline.gateway.request import Request

REVIEW_INTERVAL = 0.25  # seconds
_SMALL_BYTES = 2**17  # an answer of this size is never refused or ended for memory


class Active(Protocol):
    """A request from its admission until it is closed: a generation, or texts being pooled."""

    request: Request
    usage: Usage
    over: bool

    @property
    def refused(self) -> bool: ...

    @property
    def held_bytes(self) -> int: ...

    def stages(self) -> list[Stage]: ...

    def abort(self) -> None: ...

    def discard(self, error: ApiError) -> None:
        """Fail, and let go of the answer so far."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Call:
    """One client's request: a tool loop's turns, or the prompts of /generate, count once."""

    generations: int = 0
    has_spent: bool = False


@dataclass(slots=True)
class _Account:
    memory: Holding
    call: _Call | None  # None where no rate applies, and once it is over
    tokens: int | None = None  # that its key has paid for; None until its prompts are known


class Admission:
    def __init__(self, answers: Budget, rates: KeyRates | None) -> None:
        self._answers = answers
        self._rates = rates
        self._accounts: dict[Active, _Account] = {}
        self._calls: dict[int, _Call] = {}  # by the id of their caller
        self._timer: asyncio.TimerHandle | None = None

    def open(self, generation: Active) -> None:
        """Raises if its key is over a limit."""
        request, call = generation.request, None
        caller = request.caller
        if self._rates and caller.tenant in self._rates and not (caller.probe or caller.batch):
            if (call := self._calls.get(id(caller))) is None:
                resumed = request.age > 0
                self._rates.begin(caller.tenant, resumed=resumed)
                call = self._calls[id(caller)] = _Call(has_spent=resumed)
            call.generations += 1
        self._accounts[generation] = _Account(Holding(self._answers, caller.share), call)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REVIEW_INTERVAL, self._review)

    def charge_prompts(self, generation: Active) -> None:
        """Call before any work is sent. Raises if its key lacks the tokens or the memory."""
        account, request = self._accounts[generation], generation.request
        size = generation.held_bytes
        if size > _SMALL_BYTES and not account.memory.fits(size):
            raise self._too_large(size)
        account.memory.resize(size)
        if self._rates and (call := account.call):
            if not call.has_spent:  # requests that arrive together all pass `open`
                self._rates.check_tokens(request.caller.tenant)
                call.has_spent = True
            paid = generation.usage.prompt_tokens + len(request.answered)  # to another gateway
            account.tokens = paid if request.answered else 0
            self._charge_tokens(generation, account)

    def over(self, generation: Active) -> None:
        account, caller = self._accounts.get(generation), generation.request.caller
        if self._rates and account and (call := account.call):
            if generation.refused:
                self._rates.spend(caller.tenant, -(account.tokens or 0))
            else:
                self._charge_tokens(generation, account)
            account.call = None
            call.generations -= 1
            if not call.generations:
                del self._calls[id(caller)]
                self._rates.end(caller.tenant)

    def close(self, generation: Active) -> None:
        """Only now are its events gone: a slow client may read them long after it is over."""
        if account := self._accounts.pop(generation, None):
            account.memory.resize(0)

    def _charge_tokens(self, generation: Active, account: _Account) -> None:
        if self._rates and account.call and account.tokens is not None:
            usage = generation.usage
            if (due := usage.prompt_tokens + usage.completion_tokens - account.tokens) > 0:
                self._rates.spend(generation.request.caller.tenant, due)
                account.tokens += due

    def _review(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(REVIEW_INTERVAL, self._review) if self._accounts else None
        large = []
        for generation, account in self._accounts.items():
            self._charge_tokens(generation, account)
            account.memory.resize(size := generation.held_bytes)
            if size > _SMALL_BYTES and not generation.over:
                large.append((size, generation, account.memory))
        for size, generation, memory in sorted(large, key=lambda each: -each[0]):
            if not memory.fits(size):
                memory.resize(0)
                generation.discard(self._too_large(size))

    def _too_large(self, size: int) -> ApiError:
        most = self._answers.capacity // 2
        if size > most:
            return ApiError(
                f"This answer takes over {most >> 20:,} MiB, half of --max-answer-memory-mb. Ask "
                "for fewer texts, choices, tokens or logprobs, or stream it and read it as it "
                "comes.",
                code="answer_too_large",
            )
        message = "This API key's unread answers fill its share of the gateway's memory; try again."
        return ApiError(message, status=429, code="overloaded")
