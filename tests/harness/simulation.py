"""The scheduler against a stand-in device that checks every KV read."""

import random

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
        self.slots = [None] * (limits.pages * PAGE_SIZE)
        self.table = np.zeros(limits.table_shape, np.int32)
        self.last = [0] * limits.rows * (1 + limits.draft_depth)
        self.rng = random.Random(0)
        self.computed = 0

    def slot(self, group, row, position):
        return self.table[group, row, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def change(self, changes):
        self.table.put(*changes.edits)
        assert not set(changes.copies[0]) & set(changes.copies[1])
        for source, to in (changes.copies.T * PAGE_SIZE).tolist():
            self.slots[to : to + PAGE_SIZE] = self.slots[source : source + PAGE_SIZE]

    def advance_state(self, row, whole, start):
        """As the kernels: the log can be cut short, but what is folded cannot be taken back."""
        pages = self.table[-1, row, : self.limits.state_pages] * PAGE_SIZE
        for piece, slot in enumerate(pages.tolist()):
            if start:
                kind, read = self.slots[slot]
                assert kind == ("state", piece) and read[: start + 1] == whole[: start + 1]
                assert (len(read) - 2) // PAGE_SIZE == (start - 1) // PAGE_SIZE
            self.slots[slot : slot + PAGE_SIZE] = [(("state", piece), whole)] * PAGE_SIZE

    def run(self, plan, requests):
        salts = {row: request.job.cache_salt for row, request in requests.items()}
        assert 0 < len(plan.tokens) <= self.limits.step_tokens
        self.computed += len(plan.tokens)
        rows, groups = plan.rows.repeat(plan.counts), range(len(self.limits.groups))
        slots = self.slot(slice(len(groups)), rows, plan.positions)  # [groups, tokens]
        assert len(np.unique(slots)) == slots.size and slots.min() >= PAGE_SIZE

        for row, token, position, written in zip(
            rows.tolist(),
            plan.tokens.tolist(),
            plan.positions.tolist(),
            slots.T.tolist(),
            strict=True,
        ):
            before = self.slots[self.slot(0, row, position - 1)][1] if position else (salts[row],)
            if ~token >= self.limits.rows:  # a draft, which is mostly right
                self.last[~token] = sample(before[1:]) if self.rng.random() < 0.7 else VOCAB
            for group in groups:
                self.slots[written[group]] = (
                    group,
                    (
                        *before,
                        self.last[~token]
                        if token < 0
                        else seen(requests[row].job, position, token),
                    ),
                )
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            _, whole = self.slots[self.slot(0, row, start + count - 1)]
            assert whole[0] == salts[row]
            assert count and not any(a < start + count < b for a, b in requests[row].blocks)
            self.advance_state(row, whole, start)
            for group, window in enumerate(self.limits.windows):
                past = np.arange(max(start - (window or start + 1) + 1, 0), start + count)
                read = zip(past.tolist(), self.slot(group, row, past).tolist(), strict=True)
                assert all(self.slots[slot] == (group, whole[: at + 2]) for at, slot in read)
        texts = [self.slots[slot][1] for slot in slots[0, plan.sample_tokens]]
        tokens, stands = [sample(text[1:]) for text in texts], []
        for index, row in enumerate(plan.sample_rows):
            if index and plan.sample_rows[index - 1] == row:
                stands.append(stands[-1] and STOP != tokens[index - 1] == texts[index][-1])
            else:
                self.last[row] = tokens[index]
                stands.append(True)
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
        if self.inflight and self.inflight[0].depths is not None:
            self.process_output()
        if step := scheduler.schedule():
            if step.changes:
                self.device.change(step.changes)
            inflight = step, *self.device.run(step.plan, scheduler.rows.requests)
            if step.snapshots:
                self.device.change(step.snapshots)
        self.process_output()
        self.inflight = inflight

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
