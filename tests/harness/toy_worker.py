"""A worker process with the real link and scheduler, and arithmetic in place of a model."""

import os
import signal
import time

import msgspec
import numpy as np

from trunkline.protocol.sampling import Logprob
from trunkline.protocol.wire import (
    Abort,
    Drain,
    Finish,
    Finished,
    FlushCache,
    Load,
    Output,
    Refusal,
    Refused,
    Submit,
    WorkerInfo,
)
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings.pool import PoolSettings
from trunkline.workers.engine.jobs import checked_tokens, decline
from trunkline.workers.link import Gone, Link
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

VOCAB = 50_000
CRASH, HANG = VOCAB - 1, VOCAB - 2  # what computing these tokens does to the worker


class Toy(msgspec.Struct):
    endpoint: str
    settings: PoolSettings = PoolSettings()
    tokenizer: str = "words"
    weights: str = "v1"
    step_seconds: float = 0.005
    rows: int = 64
    pages: int = 4096
    context_length: int = 4096
    queue: int = 4096
    role: str = "whole"
    pages_at: str = ""
    groups: tuple[str, ...] = ()
    nodes: int = 1
    recurrent: bool = False
    arithmetic: str = ""
    images: bool = False  # it takes jobs with images, though it never asks for their pixels
    unable: bool = False  # it refuses every job, as if it could not read its adapter
    journal: str = ""  # a file that gets a line for each job that is accepted


def next_token(seed, position, previous):
    """Depends on the last token, so that one repeated or missing token changes all that follow."""
    return (previous * 31 + position * 17 + seed * 7) % (VOCAB - 2)


class Loop:
    def __init__(self, toy):
        self.toy = toy
        limits = Limits(toy.rows, toy.pages, toy.context_length, 8192, toy.queue, 1 << 30)
        self.scheduler = Scheduler(limits)
        shape = (VOCAB, toy.context_length, PAGE_SIZE, toy.pages, toy.rows)
        traits = dict(role=toy.role, pages_at=toy.pages_at, lark=True, recurrent=toy.recurrent)
        traits |= dict(
            images=toy.images, arithmetic=toy.arithmetic, groups=toy.groups, nodes=toy.nodes
        )
        info = WorkerInfo(toy.tokenizer, toy.weights, *shape, **traits)
        self.link = Link(toy.endpoint, toy.settings, info)
        self.requests = {}
        self.outputs = {}
        self.arrivals = 0
        self.draining = False

    def run(self):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "draining", True))
        while not (self.draining and self.link.drain()):
            for gateway, command in self.link.receive(0 if self.requests else 0.1):
                self.obey(gateway, command)
            self.step()
            scheduler = self.scheduler
            load = Load(len(scheduler.rows.requests), scheduler.waiting.requests)
            for gateway, output in self.outputs.items():
                output.load = load
                self.link.send(gateway, output)
            self.outputs.clear()
            self.link.progress(load)
        self.link.close()

    def to(self, gateway):
        return self.outputs.setdefault(gateway, Output(Load()))

    def obey(self, gateway, command):
        match command:
            case Submit(number, job):
                self.submit(gateway, number, job)
            case Abort(numbers):
                self.remove((gateway, number) for number in numbers)
            case Gone():
                self.remove([key for key in self.requests if key[0] == gateway])
            case FlushCache():
                self.scheduler.pool.evict(self.scheduler.pool.idle)
            case Drain():
                self.draining = True

    def submit(self, gateway, number, job):
        try:
            tokens = checked_tokens(job, VOCAB, self.toy.context_length)
        except ValueError as error:
            self.to(gateway).refused.append(Refused(number, Refusal.INVALID, str(error)))
            return
        self.arrivals += 1
        request = Request(self.arrivals, gateway, number, job, tokens)
        if declined := decline(request, self.scheduler):
            self.to(gateway).refused.append(declined)
        elif self.toy.unable:
            self.to(gateway).refused.append(Refused(number, Refusal.UNABLE, "No such files."))
        elif self.scheduler.add(request):
            if self.toy.journal:
                with open(self.toy.journal, "ab") as journal:
                    journal.write(msgspec.json.encode(job) + b"\n")
            self.requests[gateway, number] = request
            self.to(gateway).accepted.append(number)
        else:
            self.to(gateway).refused.append(Refused(number, Refusal.OVERLOADED, "It is full."))

    def remove(self, keys):
        for key in keys:
            if request := self.requests.pop(key, None):
                self.scheduler.remove(request)

    def step(self):
        if (step := self.scheduler.schedule()) is None:
            return
        plan, running = step.plan, self.scheduler.rows.requests
        if CRASH in plan.tokens:
            os._exit(1)
        time.sleep(1e6 if HANG in plan.tokens else self.toy.step_seconds)
        for request in step.admitted:
            output = self.to(request.gateway)
            output.cached_tokens[request.number] = request.cached_tokens
            if request.job.sampling.prompt_logprobs:
                scores = [Logprob(-1.0, [], [])] * (request.job.prompt_length - 1)
                output.prompt_logprobs[request.number] = scores
        requests = [running[row] for row in plan.sample_rows.tolist()]
        seeds = np.array([request.job.sampling.seed % 2**20 for request in requests], np.int32)
        at = plan.sample_tokens
        tokens = next_token(seeds, plan.positions[at] + 1, plan.tokens[at])
        stopped, full = self.scheduler.confirm(plan.sample_rows, tokens)
        for request, token, stop, last in zip(requests, tokens, stopped, full, strict=True):
            output = self.to(request.gateway)
            if request.job.sampling.logprobs is not None:
                output.logprobs[len(output.tokens) // 4] = Logprob(-float(token), [], [])
            output.numbers += np.int64(request.number).tobytes()
            output.tokens += np.int32(token).tobytes()
            if stop or last:
                self.remove([(request.gateway, request.number)])
                reason = Finish.STOP if stop else Finish.LENGTH
                output.finished.append(Finished(request.number, reason))


def serve(encoded):
    Loop(msgspec.json.decode(encoded, type=Toy)).run()
