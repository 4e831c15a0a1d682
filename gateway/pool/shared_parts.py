"""Sends a worker once what its jobs have in common: a prompt, a grammar, lists of tokens."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from trunkline.protocol.wire import Job, Share, Submit, ToWorker, Unshare

MIN_PROMPT_BYTES = 1024  # a shorter one costs less to repeat


class SharedParts:
    """Those that one connection's worker holds. Jobs share a part by holding the same object."""

    def __init__(self, send: Callable[[ToWorker], None]) -> None:
        self._send = send
        self._keys = itertools.count()
        self._held: dict[int, tuple[int, object]] = {}  # by id: the key, and the part, kept alive

    def submit(self, number: int, job: Job, prompt: bytes) -> None:
        """`job.tokens` begins with `prompt`."""
        keys = []
        if len(prompt) >= MIN_PROMPT_BYTES and not job.texts:
            keys.append(self._share("tokens", prompt))
            job = replace(job, tokens=job.tokens[len(prompt) :])
        if job.constraint is not None:
            keys.append(self._share("constraint", job.constraint))
            job = replace(job, constraint=None)
        if lists := [self._share(field, part) for field, part in _lists(job).items() if part]:
            keys += lists
            bare = replace(
                job.sampling, logit_bias={}, scored_ids=b"", allowed_ids=b"", bad_words=()
            )
            job = replace(job, sampling=bare)
        self._send(Submit(number, job, keys))

    def keep_only(self, jobs: Iterable[Job]) -> None:
        """Have the worker forget the parts that none of these has."""
        if not self._held:
            return
        used = {
            id(part) for job in jobs for part in (job.tokens, job.constraint, *_lists(job).values())
        }
        if unused := self._held.keys() - used:
            self._send(Unshare([self._held.pop(each)[0] for each in unused]))

    def _share(self, field: str, part: Any) -> int:
        if id(part) not in self._held:
            key = next(self._keys)
            self._send(Share(key, **{field: part}))
            self._held[id(part)] = key, part
        return self._held[id(part)][0]


def _lists(job: Job) -> dict[str, object]:
    """By their names in a `Share`."""
    sampling = job.sampling
    return {
        "logit_bias": sampling.logit_bias,
        "scored_ids": sampling.scored_ids,
        "allowed_ids": sampling.allowed_ids,
        "bad_words": sampling.bad_words,
    }
