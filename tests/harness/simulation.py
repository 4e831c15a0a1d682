"""The scheduler against a stand-in device that checks every KV read."""

import random
from collections import deque

import numpy as np

from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

VOCAB, STOP = 23, 0


def sample(tokens):
    return hash(tuple(tokens)) % VOCAB


def seen(job, position, token):
    """What the model takes a token for: within an image, that depends on the image."""
    if not job.images:
        return token
    inside = (image for image in job.images if image.start <= position < image.end)
    return token + sum(int.from_bytes(image.digest) for image in inside)


def expected(request):
    tokens = np.frombuffer(request.job.tokens, np.int32).tolist()
    tokens = [seen(request.job, *each) for each in enumerate(tokens)]
    for _ in range(request.job.sampling.max_tokens):
        tokens.append(sample(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[request.job.prompt_length :]


class Device:
    """A slot holds its group, and the salt and whole prefix that real K and V depend on."""

    def __init__(self, limits):
        self.limits = limits
        # A slot's kind is its group, or ~n for piece n of a state. Its text is an index in `texts`.
        self.pages = np.zeros((2, limits.pages, PAGE_SIZE), np.int64)
        self.kinds, self.held = self.pages.reshape(2, -1)
        self.texts, self.indices = [None], {}
        self.prefixes = [None]  # of each text: the indices of its first 1, 2, ... tokens
        self.table = np.zeros(limits.table_shape, np.int32)
        self.last = [0] * limits.rows * (1 + limits.draft_depth)
        self.accepted = np.zeros(limits.rows, np.int32)
        self.rng = random.Random(0)
        self.computed = 0

    def slot(self, group, row, position):
        return self.table[group, row, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def index(self, text, shorter=None):
        """`shorter` is the index of the text without its last token."""
        if (index := self.indices.setdefault(text, len(self.texts))) == len(self.texts):
            self.texts.append(text)
            self.prefixes.append([*self.prefixes[shorter], index] if shorter else [])
        return index

    def change(self, changes):
        self.table.put(*changes.edits)
        assert not set(changes.copies[0]) & set(changes.copies[1])
        self.pages[:, changes.copies[1]] = self.pages[:, changes.copies[0]]

    def advance_state(self, row, whole, start):
        """As the kernels: the log can be cut short, but what is folded cannot be taken back."""
        pages = self.table[-1, row, : self.limits.state_pages] * PAGE_SIZE
        for piece, slot in enumerate(pages.tolist()):
            if start:
                read = self.prefixes[self.held[slot]]
                assert self.kinds[slot] == ~piece
                assert read[start - 1] == self.prefixes[whole][start - 1]
                assert (len(read) - 1) // PAGE_SIZE == (start - 1) // PAGE_SIZE
            self.kinds[slot : slot + PAGE_SIZE] = ~piece
            self.held[slot : slot + PAGE_SIZE] = whole

    def run(self, plan, requests):
        assert 0 < len(plan.tokens) <= self.limits.step_tokens
        self.computed += len(plan.tokens)
        if plan.slack is not None:
            plan = plan.moved(np.minimum(self.accepted[plan.rows], plan.slack))
        groups = len(self.limits.groups)
        slots = self.slot(slice(groups), plan.rows.repeat(plan.counts), plan.positions)
        assert len(set(slots.ravel().tolist())) == slots.size and slots.min() >= PAGE_SIZE
        spans = [*zip(plan.rows.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True)]
        self.kinds[slots] = np.arange(groups)[:, None]

        given, done = plan.tokens.tolist(), 0
        for row, start, count in spans:
            job, written = requests[row].job, []
            salt = self.index((job.cache_salt,))
            index = self.held[self.slot(0, row, start - 1)] if start else salt
            for position, token in enumerate(given[done : done + count], start):
                before = self.texts[index]
                if ~token >= self.limits.rows:  # a draft, which is mostly right
                    self.last[~token] = sample(before[1:]) if self.rng.random() < 0.7 else VOCAB
                token = self.last[~token] if token < 0 else seen(job, position, token)
                written.append(index := self.index((*before, token), index))
            self.held[slots[:, done : done + count]] = written
            done += count
        for row, start, count in spans:
            end = start + count
            whole = self.held[self.slot(0, row, end - 1)]
            assert self.texts[whole][0] == requests[row].job.cache_salt
            assert count and not any(a < end < b for a, b in requests[row].blocks)
            self.advance_state(row, whole, start)
            for group, window in enumerate(self.limits.windows):
                oldest = max(start - window + 1, 0) if window else 0
                pages = self.pages[:, self.table[group, row]]
                kinds, held = pages.reshape(2, -1)[:, oldest:end].tolist()
                assert set(kinds) == {group} and held == self.prefixes[whole][oldest:]
        texts = [self.texts[index] for index in self.held[slots[0, plan.sample_tokens]]]
        tokens, stands = [sample(text[1:]) for text in texts], []
        for index, row in enumerate(plan.sample_rows):
            if index and plan.sample_rows[index - 1] == row:
                stands.append(stands[-1] and STOP != tokens[index - 1] == texts[index][-1])
                self.accepted[row] += stands[-1]
            else:
                stands.append(True)
                self.accepted[row] = 0
            if stands[-1] and self.limits.stages == 1:  # or else it is sampled some steps later
                self.last[row] = tokens[index]
        return np.array(tokens, np.int32), np.array(stands, np.bool_)


class Simulation:
    def __init__(self, limits, restoring=lambda _: False):
        rng = np.random.default_rng(0)
        self.scheduler = Scheduler(
            limits, restoring, offer=lambda _, __, most: rng.integers(most + 1, dtype=np.int32)
        )
        self.device = Device(limits)
        self.open = {}  # request: its answer so far
        self.done = {}
        self.launched = deque()
        self.inflight = None
        self.keys = 0

    def add(self, prompt, max_tokens, stops=(), blocks=(), **fields):
        tokens = np.array(prompt, np.int32)
        job = Job(
            tokens.tobytes(), len(prompt), Sampling(max_tokens, 0, stop_token_ids=stops), **fields
        )
        self.keys += 1
        request = Request(self.keys, "gateway", self.keys, job, tokens, blocks=blocks)
        if not self.scheduler.add(request):
            return None
        self.open[request] = []
        return request

    def step(self):
        """As the engine does it: plan a step, and only then read the one before."""
        scheduler, inflight = self.scheduler, None
        if self.inflight and self.inflight[0].depths is not None and scheduler.limits.state_pages:
            self.process_output()
        if step := scheduler.schedule(self.inflight and self.inflight[0]):
            if step.changes:
                self.device.change(step.changes)
            self.launched.append((step, *self.device.run(step.plan, scheduler.rows.requests)))
            if step.snapshots:
                self.device.change(step.snapshots)
        if len(self.launched) >= (scheduler.limits.stages if step else 1):
            inflight = self.collect(*self.launched.popleft())
        self.process_output()
        self.inflight = inflight

    def collect(self, step, tokens, stands):
        if self.scheduler.limits.stages == 1:
            return step, tokens, stands
        alive, step = self.scheduler.still_running(step), self.scheduler.sampling(step)
        for row, token in zip(step.plan.sample_rows, tokens[alive].tolist(), strict=True):
            self.device.last[row] = token
        return step, tokens[alive], stands[alive]

    def process_output(self):
        if self.inflight:
            scheduler, (step, tokens, stands), self.inflight = self.scheduler, self.inflight, None
            alive = scheduler.still_running(step) & stands
            rows, tokens = step.plan.sample_rows[alive], tokens[alive]
            ends = scheduler.confirm(
                rows, tokens, None if step.depths is None else step.depths[alive]
            )
            for row, token, *end in zip(rows, tokens, *ends, strict=True):
                request = scheduler.rows.requests[row]
                self.open[request].append(token)
                if any(end):
                    scheduler.remove(request)
                    self.done[request] = self.open.pop(request)

    def finish(self):
        while self.open:
            self.step()


def limits(**changes):
    values = dict(rows=8, pages=200, context_length=1000, step_tokens=64)
    return Limits(**values | dict(queued_requests=1000, queued_tokens=10**6) | changes)
