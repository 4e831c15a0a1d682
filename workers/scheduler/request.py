"""A request as a worker knows it."""

from bisect import bisect_left
from dataclasses import dataclass

from trunkline.protocol.wire import Job
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.salt import Salt

NO_ROW = -1


@dataclass(slots=True, eq=False)
class Request:
    key: int  # counts this worker's requests in order of arrival
    gateway: str
    number: int  # the gateway's name for it
    job: Job
    tokens: Ints  # all that are known when it takes a row: the prompt, then any answer so far
    reuses_cache: bool = True  # off while every prompt position must pass through the model
    most_reused: int | None = None  # nor may a cache serve more tokens than this
    row: int = NO_ROW
    cached_tokens: int | None = None  # of the prompt, at first admission
    ready: bool = True  # or else it keeps its place in the queue, and others pass it
    # Ascending starts and ends of runs of tokens that see one another, and so share a step. A hit
    # may end within one: the cached tokens saw the rest. None is longer than a step.
    blocks: tuple[tuple[int, int], ...] = ()
    weights: bytes = b""  # the fingerprint of the worker's last update, if it has had one

    @property
    def reusable(self) -> Ints:
        """The tokens that a cache may serve. The last passes through the model, for its logits."""
        return self.tokens[: -1 if self.reuses_cache else 0][: self.most_reused]

    @property
    def salt(self) -> Salt:
        """Lengths keep one part from posing as another. No digest is 255 bytes long."""
        job = self.job
        adapter = job.adapter.digest if job.adapter else b""
        marks = tuple([(image.start, image.digest) for image in job.images]) if job.images else ()
        weights = bytes([255, len(self.weights)]) + self.weights if self.weights else b""
        return Salt(weights + bytes([len(adapter)]) + adapter + job.cache_salt, marks)

    def block_around(self, end: int) -> tuple[int, int]:
        """The block that a span would cut if it stopped at `end`, or else `end` twice."""
        before = bisect_left(self.blocks, (end,))
        return (
            self.blocks[before - 1] if before and self.blocks[before - 1][1] > end else (end, end)
        )

    def span(self, start: int, wanted: int, most: int) -> int:
        """The length of a span that cuts no block: up to `wanted`, or else up to `most`, or 0."""
        if not self.blocks:
            return wanted
        first, end = self.block_around(start + wanted)
        if first > start:
            return first - start
        return end - start if end - start <= most else 0
