"""Jobs in, tokens out: joins the scheduler, the runner, the sampler and the grammars."""

import itertools
from dataclasses import dataclass

import numpy as np

from protocol.wire import Finish, Finished, Job, Load, Output, Refusal, Refused
from workers.grammar.grammars import Grammars
from workers.jobs import checked_tokens
from workers.outputs import Outputs
from workers.runner.interface import Runner
from workers.sampling.draw import NO_TOKEN, Draw
from workers.sampling.masks import MaskBuffer
from workers.sampling.prompts import PromptScorer
from workers.sampling.sampler import PendingTokens, Sampler
from workers.scheduler.request import Request
from workers.scheduler.scheduler import Limits, Scheduler, Step


@dataclass(frozen=True, slots=True)
class _Flight:
    step: Step
    pending: PendingTokens


class Engine:
    """With `overlap`, step N+1 is launched before step N's tokens are read."""

    def __init__(
        self,
        limits: Limits,
        vocab_size: int,
        runner: Runner,
        draw: Draw,
        grammars: Grammars,
        *,
        overlap: bool,
    ) -> None:
        self.scheduler = Scheduler(limits)
        self._vocab_size = vocab_size
        self._runner = runner
        self._grammars = grammars
        self._overlap = overlap
        self._sampler = Sampler(draw, vocab_size, runner.last_tokens)
        self._masks = MaskBuffer(limits.rows, vocab_size, runner.last_tokens.device)
        self._scorer = PromptScorer(runner)
        self._outputs = Outputs(limits.rows)

        self._keys = itertools.count()
        self._requests: dict[tuple[str, int], Request] = {}
        self._compiling: dict[int, Request] = {}  # by key; they queue once their grammar is ready
        self._constrained = np.zeros(limits.rows, np.bool_)
        self._flight: _Flight | None = None

    @property
    def idle(self) -> bool:
        return not self._requests and self._flight is None

    @property
    def runnable(self) -> bool:
        """Whether `step` has more to do than look for compiled grammars."""
        return len(self._requests) > len(self._compiling) or self._flight is not None

    def submit(self, gateway: str, number: int, job: Job) -> None:
        limits = self.scheduler.limits
        try:
            tokens = checked_tokens(job, self._vocab_size, limits.context_length)
        except ValueError as error:
            self._refuse(gateway, number, Refusal.INVALID, str(error))
            return
        reuses_cache = not job.sampling.prompt_logprobs
        request = Request(next(self._keys), gateway, number, job, tokens, reuses_cache)
        if job.constraint is None:
            self._enqueue(request)
        elif len(self._compiling) >= limits.queued_requests + limits.rows and not job.resumed:
            self._refuse(gateway, number, Refusal.OVERLOADED, "Too many grammars are compiling.")
        else:
            self._requests[gateway, number] = self._compiling[request.key] = request
            self._grammars.request(request.key, job)

    def abort(self, gateway: str, number: int) -> None:
        if request := self._requests.get((gateway, number)):
            if self._compiling.pop(request.key, None) is None:
                self.scheduler.remove(request)
            self._forget(request)

    def abort_all(self, gateway: str) -> None:
        for number in [number for owner, number in self._requests if owner == gateway]:
            self.abort(gateway, number)
        self._outputs.forget(gateway)

    def flush_cache(self) -> None:
        self.scheduler.pool.evict(self.scheduler.pool.idle)

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return Load(
            running=len(scheduler.rows.requests),
            waiting=scheduler.waiting.requests + len(self._compiling),
            waiting_tokens=scheduler.waiting.tokens,
            used_pages=pool.capacity - pool.available,
            cached_pages=pool.idle,
            preemptions=scheduler.preemptions,
        )

    def step(self) -> dict[str, Output]:
        """Launch one step, and return what there is to tell each gateway."""
        if self._compiling:
            self._enqueue_compiled()
        flight = None
        if step := self.scheduler.schedule():
            for request in step.admitted:
                self._admit(request)
            self._runner.forward(step.plan)
            self._scorer.score(step.plan)
            flight = _Flight(step, self._sample(step))
        self._land()
        self._flight = flight
        if not self._overlap:
            self._land()
        return self._outputs.take(self.load())

    def _sample(self, step: Step) -> PendingTokens:
        plan, masks = step.plan, None
        if not len(plan.sample_rows):
            return self._sampler.skip()
        logits = self._runner.logits(plan.sample_tokens)
        constrained = self._constrained[plan.sample_rows]
        if constrained.any():
            self._land()  # a mask follows from the previous token; the forward pass runs meanwhile
            samples = np.flatnonzero(constrained & self.scheduler.still_running(step))
            if len(samples):
                masks = self._masks.fill(self._grammars, plan.sample_rows, samples)
        positions = plan.positions[plan.sample_tokens] + 1
        return self._sampler.sample(logits, plan.sample_rows, positions, masks)

    def _enqueue(self, request: Request) -> None:
        if self.scheduler.add(request):
            self._requests[request.gateway, request.number] = request
            self._outputs.to(request.gateway).accepted.append(request.number)
        else:
            self._forget(request)
            self._refuse(request.gateway, request.number, Refusal.OVERLOADED, "The queue is full.")

    def _enqueue_compiled(self) -> None:
        for key, error in self._grammars.poll():
            request = self._compiling.pop(key)
            if error is None:
                self._enqueue(request)
            else:
                self._forget(request)
                self._refuse(request.gateway, request.number, Refusal.INVALID, error)

    def _refuse(self, gateway: str, number: int, reason: Refusal, message: str) -> None:
        self._outputs.to(gateway).refused.append(Refused(number, reason, message))

    def _admit(self, request: Request) -> None:
        self._sampler.admit(request)
        self._scorer.admit(request)
        self._outputs.admit(request)
        if request.cached_tokens:
            self._outputs.to(request.gateway).cached_tokens[request.number] = request.cached_tokens
        self._constrained[request.row] = constrained = request.job.constraint is not None
        if constrained:
            self._grammars.bind(request.key, request.row)

    def _land(self) -> None:
        """Wait for the step in flight, pass its tokens on, and end the requests that they end."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        tokens, by_sample = flight.pending.wait()
        rows = flight.step.plan.sample_rows
        logprobs = {int(rows[sample]): logprob for sample, logprob in by_sample.items()}
        alive = self.scheduler.still_running(flight.step)
        drawn = alive & (tokens != NO_TOKEN)
        failed = rows[alive ^ drawn].tolist()
        rows, tokens = rows[drawn], tokens[drawn]

        stopped, full = self.scheduler.confirm(rows, tokens)
        ended = stopped | full
        advancing = self._constrained[rows] & ~ended
        if advancing.any():
            self._grammars.advance(rows[advancing], tokens[advancing])
        for request, scores in self._scorer.take(rows):
            self._outputs.to(request.gateway).prompt_logprobs[request.number] = scores
        self._outputs.add_tokens(rows, tokens, logprobs)
        for row, stop in zip(rows[ended].tolist(), stopped[ended].tolist(), strict=True):
            self._finish(row, Finish.STOP if stop else Finish.LENGTH)
        for row in failed:
            self._finish(row, Finish.ERROR, "No token can continue this answer.")

    def _finish(self, row: int, reason: Finish, message: str = "") -> None:
        request = self.scheduler.rows.requests[row]
        self.scheduler.remove(request)
        self._forget(request)
        finished = Finished(request.number, reason, message)
        self._outputs.to(request.gateway).finished.append(finished)

    def _forget(self, request: Request) -> None:
        self._requests.pop((request.gateway, request.number), None)
        self._scorer.drop(request)
        if request.job.constraint is not None:
            self._grammars.drop(request.key)
