"""Tokenizes text through a cache of its segments, off the event loop when there is much to do.

A tokenizer splits text at its added tokens before anything else, so text cut just before a
special token gives the same ids piece by piece as it does whole. A system prompt, a tool list
and each earlier turn are then tokenized once.
"""

import asyncio
import os
import re
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Executor
from itertools import islice, pairwise

from tokenizers import Tokenizer

from trunkline.gateway.prompt.parts import in_parts, splits_before_spaces

ID_BYTES = 4  # ids are packed as int32
MAX_CHARACTERS_PER_TOKEN = 32  # on average; only padding is sparser, and it is slow to tokenize
_ALWAYS_TRIED_CHARACTERS = 2**20
_INLINE_CHARACTERS = 4096  # a few milliseconds; for less, a thread costs more than it frees
# These bound the work on the loop; the rest of the text is one segment.
_MAX_SEGMENTS, _MAX_SEARCHED_CHARACTERS = 2048, 2**21
_ENTRY_OVERHEAD = 250  # bytes
_PROBE_CHARACTERS = 32768
_PROBE_SLACK = 64  # tokens that cutting the text at an arbitrary place may add

_Key = tuple[bytes, str]  # cache salt, segment


class TooManyTokens(Exception):
    """The text is so far over its limit that it was not tokenized to the end."""


def refuse_hopeless(characters: int, limit: int) -> None:
    if characters > max(MAX_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TRIED_CHARACTERS):
        raise TooManyTokens


class TokenCache:
    def __init__(
        self, tokenizer: Tokenizer, template: str, capacity: int, executor: Executor
    ) -> None:
        """`template` is text that holds the special tokens worth cutting at."""
        # The library's own threads would cost each short prompt more than they save.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._tokenizer = tokenizer
        self._executor = executor
        self._cuts = re.compile(
            "|".join(map(re.escape, _cut_tokens(tokenizer, template))) or "(?!)"
        )
        self._tokenize = self._in_parts if splits_before_spaces(tokenizer) else self._whole
        self._capacity = capacity
        self._entries: OrderedDict[_Key, bytes] = OrderedDict()
        self._running: dict[_Key, asyncio.Future[dict[str, bytes]]] = {}
        self.size = 0  # bytes

    def split(self, text: str, also_at: Iterable[int] = ()) -> list[str]:
        matches = islice(self._cuts.finditer(text, 0, _MAX_SEARCHED_CHARACTERS), _MAX_SEGMENTS)
        starts = sorted({0, *[match.start() for match in matches], *also_at})
        return [text[start:end] for start, end in pairwise([*starts, len(text)])]

    async def encode(self, segments: list[str], limit: int, salt: bytes = b"") -> list[bytes]:
        """Each segment's packed ids. Entries are kept apart by `salt`, as timing reveals a hit."""
        found: dict[str, bytes] = {}
        missing: dict[str, None] = {}
        for segment in segments:
            key = (salt, segment)
            if (ids := self._entries.get(key)) is None:
                missing[segment] = None
            else:
                self._entries.move_to_end(key)
                found[segment] = ids
        characters = sum(map(len, missing))
        if characters <= _INLINE_CHARACTERS:
            found |= self._keep(salt, self._tokenize(list(missing)))
        else:
            loop = asyncio.get_running_loop()
            refuse_hopeless(characters, limit)
            if characters > max(8 * limit, _PROBE_CHARACTERS):
                await loop.run_in_executor(self._executor, self._probe, "".join(missing), limit)
            for job in self._jobs(salt, list(missing)):
                found |= await asyncio.shield(job)  # other requests may be waiting for it
        return [found[segment] for segment in segments]

    def _jobs(self, salt: bytes, segments: list[str]) -> set[asyncio.Future[dict[str, bytes]]]:
        """The work that covers `segments`, started here unless another request already has."""

        def finish(job: asyncio.Future[dict[str, bytes]]) -> None:
            for segment in new:
                del self._running[salt, segment]
            if not job.cancelled() and job.exception() is None:
                self._keep(salt, job.result())

        if new := [segment for segment in segments if (salt, segment) not in self._running]:
            loop = asyncio.get_running_loop()
            job = loop.run_in_executor(self._executor, self._tokenize, new)
            job.add_done_callback(finish)
            self._running.update({(salt, segment): job for segment in new})
        return {self._running[salt, segment] for segment in segments}

    def _whole(self, segments: list[str]) -> dict[str, bytes]:
        # Unlike `encode`, this computes no offsets and releases the GIL.
        encodings = self._tokenizer.encode_batch_fast(segments, add_special_tokens=False)
        return {s: array("i", e.ids).tobytes() for s, e in zip(segments, encodings, strict=True)}

    def _in_parts(self, segments: list[str]) -> dict[str, bytes]:
        cut = {segment: in_parts(segment) for segment in segments}
        ids = self._whole([part for parts in cut.values() for part in parts])
        return {segment: b"".join(map(ids.__getitem__, parts)) for segment, parts in cut.items()}

    def _probe(self, text: str, limit: int) -> None:
        """Give up early on hopeless text: tokenizing takes some 100 bytes for each character."""
        count = 0
        for start in range(0, len(text), _PROBE_CHARACTERS):
            piece = text[start : start + _PROBE_CHARACTERS]
            count += len(self._tokenize([piece])[piece]) // ID_BYTES - _PROBE_SLACK
            if count > limit:
                raise TooManyTokens

    def _keep(self, salt: bytes, tokenized: dict[str, bytes]) -> dict[str, bytes]:
        for segment, ids in tokenized.items():
            cost = _cost(segment, ids)
            if cost <= self._capacity // 4 and (salt, segment) not in self._entries:
                self._entries[salt, segment] = ids
                self.size += cost
        while self.size > self._capacity:
            (_, segment), ids = self._entries.popitem(last=False)
            self.size -= _cost(segment, ids)
        return tokenized


def _cost(segment: str, ids: bytes) -> int:
    # Python keeps a UTF-8 copy beside a string that is not ASCII once the tokenizer has read it.
    return len(segment) * (1 if segment.isascii() else 8) + len(ids) + _ENTRY_OVERHEAD


def _cut_tokens(tokenizer: Tokenizer, template: str) -> list[str]:
    """The tokens of `template` whose text always starts a token, whatever comes before it."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.lstrip or token.single_word for token in added):
        return []  # these look at their neighbours
    tails = {token.content[k:] for token in added for k in range(1, len(token.content))}
    return [
        text
        for token in added
        if (text := token.content) in template
        and token.special
        and not token.normalized
        and not text[0].isspace()
        and not any(tail.startswith(text) or text.startswith(tail) for tail in tails)
    ]
