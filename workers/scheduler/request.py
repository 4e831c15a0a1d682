"""A request as a worker knows it."""

from dataclasses import dataclass

from trunkline.protocol.wire import Job
from trunkline.workers.scheduler.plan import Ints

NO_ROW = -1


@dataclass(slots=True, eq=False)
class Request:
    key: int  # counts this worker's requests in order of arrival
    gateway: str
    number: int  # the gateway's name for it
    job: Job
    tokens: Ints  # all that are known when it takes a row: the prompt, then any answer so far
    reuses_cache: bool = True  # off while every prompt position must pass through the model
    row: int = NO_ROW
    cached_tokens: int | None = None  # of the prompt, at first admission

    @property
    def reusable(self) -> Ints:
        """The tokens that a cache may serve. The last passes through the model, for its logits."""
        return self.tokens[: -1 if self.reuses_cache else 0]

    @property
    def salt(self) -> bytes:
        """What its pages' hashes begin with. The length keeps a salt from posing as an adapter."""
        adapter = self.job.adapter.digest if self.job.adapter else b""
        return bytes([len(adapter)]) + adapter + self.job.cache_salt
