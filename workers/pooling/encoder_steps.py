"""An encoder's steps: whole groups, packed end to end up to a number of tokens."""

import numpy as np
from torch import Tensor

from trunkline.protocol.wire import Load
from trunkline.workers.pooling.engine import Piece, TextGroup
from trunkline.workers.pooling.pooler import Pooler, Spans
from trunkline.workers.runner.encoder import EncoderRunner
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.waiting import WaitingQueue


class EncoderSteps:
    def __init__(
        self,
        runner: EncoderRunner,
        pooler: Pooler,
        waiting: WaitingQueue,
        step_tokens: int,
        padding_id: int | None,
    ) -> None:
        """A group with more than `step_tokens` has a step to itself."""
        self._runner = runner
        self._pooler = pooler
        self._waiting = waiting
        self._step_tokens = step_tokens
        self._padding_id = padding_id
        self._queued: dict[Request, TextGroup] = {}
        self._running = self._unfinished_tokens = self._computed_tokens = 0

    def warm_up(self, context_length: int) -> None:
        """Run the largest step, so that no request waits for its kernels or lacks its memory."""
        texts = -(-self._step_tokens // context_length)
        lengths = np.full(texts, context_length, np.int32)
        tokens, zeros = np.zeros(texts * context_length, np.int32), np.zeros_like(lengths)
        hidden = self._runner.forward(tokens, tokens, tokens > 0, lengths)
        self._pooler(hidden, Spans(zeros, lengths, lengths, zeros, zeros)).cpu()

    def add(self, group: TextGroup) -> bool:
        if has_room := self._waiting.has_room(group.request, free_rows=1):
            self._waiting.add(group.request)
            self._queued[group.request] = group
            self._unfinished_tokens += len(group.request.tokens)
        return has_room

    def remove(self, group: TextGroup) -> None:
        self._unfinished_tokens -= len(group.request.tokens)
        if self._queued.pop(group.request, None):
            self._waiting.remove(group.request)
        else:
            self._running -= 1

    def launch(self) -> tuple[Tensor, list[Piece]] | None:
        if not (groups := self._take()):
            return None
        tokens = np.frombuffer(b"".join([each.request.job.tokens for each in groups]), np.int32)
        lengths = np.frombuffer(b"".join([each.texts.lengths for each in groups]), np.int32)
        places = np.arange(len(tokens), dtype=np.int32)
        places -= (lengths.cumsum(dtype=np.int32) - lengths).repeat(lengths)
        seconds = b"".join([each.texts.seconds or each.texts.lengths for each in groups])
        types = places >= np.frombuffer(seconds, np.int32).repeat(lengths)
        positions = self._positions(tokens, places, lengths)
        hidden = self._runner.forward(tokens, positions, types, lengths)

        counts = [len(each.lengths) for each in groups]
        skipped = np.array([each.texts.skipped for each in groups], np.int32).repeat(counts)
        zeros = np.zeros_like(lengths)
        vectors = self._pooler(hidden, Spans(zeros, lengths, lengths, skipped, zeros))
        per_token = self._pooler.per_token
        return vectors, [
            Piece(group, 0, len(group.request.tokens) if per_token else count, count)
            for group, count in zip(groups, counts, strict=True)
        ]

    def load(self) -> Load:
        return Load(
            running=self._running,
            waiting=self._waiting.requests,
            waiting_tokens=self._unfinished_tokens,  # there are no pages to show the others
            computed_tokens=self._computed_tokens,
        )

    def flush_cache(self) -> None:
        pass

    def audit(self) -> None:
        assert not (self._queued or self._running or self._unfinished_tokens)

    def _take(self) -> list[TextGroup]:
        groups, tokens = list[TextGroup](), 0
        while request := self._waiting.first(()):
            if groups and tokens + len(request.tokens) > self._step_tokens:
                break
            self._waiting.admit(request, len(request.tokens))
            groups.append(self._queued.pop(request))
            tokens += len(request.tokens)
        self._running += len(groups)
        self._computed_tokens += tokens
        return groups

    def _positions(self, tokens: Ints, places: Ints, lengths: Ints) -> Ints:
        if (padding := self._padding_id) is None:
            return places
        real = tokens != padding
        so_far = real.cumsum(dtype=np.int32)
        before = (so_far - real)[places == 0]
        positions: Ints = (so_far - before.repeat(lengths)) * real + padding
        return positions
