"""Tokenizes a request's items, cuts or refuses the long ones, and packs them into groups."""

import asyncio
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, cast

from tokenizers import Tokenizer, normalizers

from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.threads import ThreadsByKey
from trunkline.gateway.pooling.request import Inputs, Item, Pair
from trunkline.gateway.pooling.template import Template
from trunkline.gateway.prompt.tokens import MAX_CHARACTERS_PER_TOKEN
from trunkline.gateway.request import Conversation
from trunkline.gateway.sampling import check_ids, context_exceeded
from trunkline.protocol.wire import GROUP_TOKENS, Texts, WorkerInfo
from trunkline.shared.pooling import PoolingConfig

_THREADS = 4  # for one key
_INLINE_CHARACTERS = 1024  # a fraction of a millisecond; for less, a thread costs more
_CHUNK_CHARACTERS = 32768  # that a thread takes at once
_ITEM_CHARACTERS = 16  # what any item costs, however short
_ALWAYS_TRIED_CHARACTERS = 65536
_PLACE = "TRUNKLINE0TEXT0GOES0HERE"


class Group(NamedTuple):
    """One job's worth."""

    tokens: bytes  # packed int32
    texts: Texts


class _Frame(NamedTuple):
    """The ids that the tokenizer puts around a text, or around and between a pair's."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    first_middle: int | None  # how much of `middle` has token type 0; None: all tokens have

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


_NO_FRAME = _Frame([], [], [], None)


def characters(item: Item) -> int:
    if isinstance(item, Pair):
        return len(item.query) + len(item.document)
    if isinstance(item, Conversation):
        return sum(len(message.content) + _ITEM_CHARACTERS for message in item.messages)
    return len(item)


class GroupTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: Template, config: PoolingConfig) -> None:
        if config.lower_case:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._tokenizer = tokenizer
        self._size = tokenizer.get_vocab_size()
        self._template = template
        self._config = config
        self._single, self._pair = _frame_of(tokenizer), _frame_of(tokenizer, "a")
        self._threads = ThreadsByKey(2 * _THREADS, _THREADS, "tokenize")

    def close(self) -> None:
        self._threads.shutdown()

    def is_framed(self, ids: list[int]) -> bool:
        """Whether they have the special tokens that this tokenizer gives every text."""
        opening, _, closing, _ = self._single
        return ids[: len(opening)] == opening and ids[len(ids) - len(closing) :] == closing

    async def groups(self, inputs: Inputs, info: WorkerInfo) -> list[Group]:
        """Raises for the first item that is at fault."""
        extra = len(inputs.prompt) + _ITEM_CHARACTERS
        sizes = [characters(item) + extra for item in inputs.items]
        if sum(sizes) <= _INLINE_CHARACTERS:
            return self._groups(inputs, slice(0, len(sizes)), info)
        loop, groups = asyncio.get_running_loop(), []
        running: deque[asyncio.Future[list[Group]]] = deque()
        try:
            for chunk in _runs(sizes, _CHUNK_CHARACTERS):
                if len(running) == 2 * _THREADS:  # the key's other requests get their turns
                    groups += await running.popleft()
                work = loop.run_in_executor(self._threads, self._groups, inputs, chunk, info)
                running.append(work)
            while running:
                groups += await running.popleft()
        finally:
            for work in running:
                if not work.cancel():
                    work.exception()  # or asyncio logs that nobody has looked
        return groups

    def _groups(self, inputs: Inputs, chunk: slice, info: WorkerInfo) -> list[Group]:
        items, seconds = inputs.items[chunk], list[int]()
        limit = min(inputs.max_tokens or info.context_length, info.context_length)
        items = _not_hopeless(items, inputs, chunk.start, limit)
        first, config = items[0], self._config
        if isinstance(first, list):
            for index, ids in enumerate(cast(list[list[int]], items), chunk.start):
                check_ids(f"{inputs.field}[{index}]", ids, info.vocab_size)
            sequences = self._of_ids(cast(list[list[int]], items), inputs, limit)
        elif isinstance(first, str) and not config.as_messages:
            sequences = self._of_texts(cast(list[str], items), inputs, limit)
        elif isinstance(first, Pair) and not self._template.writes_pairs:
            sequences, seconds = self._of_pairs(cast(list[Pair], items), inputs, limit)
        else:
            sequences = self._of_template(cast(list[Pair], items), inputs, limit)

        if config.padding_id is not None:
            for ids in sequences:
                while len(ids) > 1 and ids[-1] == config.padding_id:
                    ids.pop()
        lengths = [*map(len, sequences)]
        if not 0 < min(lengths) <= max(lengths) <= limit or self._size > info.vocab_size:
            for index, ids in enumerate(sequences, chunk.start):
                _check(ids, inputs, index, limit, info.vocab_size)
        skipped = 0 if config.pools_prompt else self._prompt_tokens(inputs, first)
        return [
            Group(
                array("i", chain.from_iterable(sequences[run])).tobytes(),
                Texts(_packed(lengths[run]), _packed(seconds[run]), skipped),
            )
            for run in _runs(lengths, GROUP_TOKENS)
        ]

    def _encode(self, texts: Sequence[str], special: bool = False) -> list[list[int]]:
        # Unlike `encode`, this computes no offsets and releases the GIL.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        return [encoding.ids for encoding in encodings]

    def _of_ids(self, items: list[list[int]], inputs: Inputs, limit: int) -> list[list[int]]:
        opening, _, closing, _ = self._single
        sequences = []
        for ids in items:
            ids = opening + ids + closing if inputs.add_special_tokens else ids
            kept = (len(opening), len(closing)) if self.is_framed(ids) else (0, 0)
            sequences.append(_cut(ids, *kept, inputs, limit) if inputs.truncate else ids)
        return sequences

    def _of_texts(self, texts: list[str], inputs: Inputs, limit: int) -> list[list[int]]:
        special = inputs.add_special_tokens is not False
        sequences = self._encode([inputs.prompt + text for text in texts], special)
        if not inputs.truncate:
            return sequences
        frame = self._single if special else _NO_FRAME
        head = self._prompt_tokens(inputs, "") or len(frame.opening)
        return [_cut(ids, head, len(frame.closing), inputs, limit) for ids in sequences]

    def _of_pairs(
        self, pairs: list[Pair], inputs: Inputs, limit: int
    ) -> tuple[list[list[int]], list[int]]:
        """Also where each one's second token type starts, if there is one."""
        frame = self._pair if inputs.add_special_tokens is not False else _NO_FRAME
        distinct = list({pair.query for pair in pairs})
        encoded = self._encode([inputs.prompt + query for query in distinct])
        queries = dict(zip(distinct, encoded, strict=True))
        sequences, seconds = [], []
        for pair, document in zip(pairs, self._encode([p.document for p in pairs]), strict=True):
            query = queries[pair.query]
            if inputs.truncate:
                most = min(len(document), inputs.max_document_tokens or len(document))
                first, second = _longest_first(len(query), most, max(limit - frame.size, 2))
                query, document = _keep(query, first, inputs), _keep(document, second, inputs)
            sequences.append([*frame.opening, *query, *frame.middle, *document, *frame.closing])
            if frame.first_middle is not None:
                seconds.append(len(frame.opening) + len(query) + frame.first_middle)
        return sequences, seconds

    def _of_template(
        self, items: Sequence[str | Pair | Conversation], inputs: Inputs, limit: int
    ) -> list[list[int]]:
        @cache
        def around(blank: str | Pair) -> list[int]:
            head, _, tail = self._template.render(blank, inputs.prompt).partition(_PLACE)
            return [*map(len, self._encode([head.rstrip(" "), tail]))]

        def cut(item: str | Pair | Conversation, ids: list[int]) -> list[int]:
            if isinstance(item, Conversation):
                return _cut(ids, 0, 0, inputs, limit)
            head, tail = around(Pair(item.query, _PLACE) if isinstance(item, Pair) else _PLACE)
            return _cut(ids, head, tail, inputs, limit)

        texts = [self._template.render(item, inputs.prompt) for item in items]
        sequences = self._encode(texts, bool(inputs.add_special_tokens))
        return [*map(cut, items, sequences)] if inputs.truncate else sequences

    def _prompt_tokens(self, inputs: Inputs, item: Item) -> int:
        """With the special tokens before it. Only a plain text has such a prompt."""
        if not inputs.prompt or not isinstance(item, str) or self._config.as_messages:
            return 0
        opening = self._single.opening if inputs.add_special_tokens is not False else []
        return len(opening) + len(self._encode([inputs.prompt])[0])


def _frame_of(tokenizer: Tokenizer, second: str | None = None) -> _Frame:
    encoding = tokenizer.encode("a", pair=second)
    ids, types, added = encoding.ids, encoding.type_ids, encoding.special_tokens_mask
    own = [at for at, special in enumerate(added) if not special]
    between = [at for at in range(own[0], own[-1]) if added[at]]
    typed = second is not None and types[own[-1]] == 1
    first_middle = sum(types[at] == 0 for at in between) if typed else None
    return _Frame(ids[: own[0]], [ids[at] for at in between], ids[own[-1] + 1 :], first_middle)


def _runs(sizes: list[int], most: int) -> Iterator[slice]:
    """Neighbours that come to at most so much, or one alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def _packed(numbers: list[int]) -> bytes:
    return array("i", numbers).tobytes()


def _not_hopeless(items: Sequence[Item], inputs: Inputs, start: int, limit: int) -> Sequence[Item]:
    """Tokenizing takes some 100 bytes for each character, so text far too long is cut before."""
    most = max(MAX_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TRIED_CHARACTERS)
    if len(items) > 1 or characters(item := items[0]) + len(inputs.prompt) <= most:
        return items  # so long an item has a chunk to itself
    if isinstance(item, list):
        return items
    if not inputs.truncate or isinstance(item, Conversation) or len(inputs.prompt) > most:
        raise _too_long(inputs, start, limit, "far more")
    kept = slice(-most, None) if inputs.side == "left" else slice(most)
    return [Pair(item.query[kept], item.document[kept]) if isinstance(item, Pair) else item[kept]]


def _keep(ids: list[int], count: int, inputs: Inputs) -> list[int]:
    return ids[len(ids) - count :] if inputs.side == "left" else ids[:count]


def _cut(ids: list[int], head: int, tail: int, inputs: Inputs, limit: int) -> list[int]:
    """So many tokens at each end stay, and one between them, even if that is too many."""
    room = max(min(limit - head - tail, inputs.max_document_tokens or limit), 1)
    if (end := len(ids) - tail) - head <= room:
        return ids
    return ids[:head] + _keep(ids[head:end], room, inputs) + ids[end:]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """As transformers cuts a pair: the longer one, and both once they are alike."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _check(ids: list[int], inputs: Inputs, index: int, limit: int, vocab_size: int) -> None:
    name = f"{inputs.field}[{index}]"
    if not ids:
        raise ApiError(f"`{name}` is empty; the model needs a token.", param=name)
    if len(ids) > limit:
        raise _too_long(inputs, index, limit, f"{len(ids):,}")
    check_ids(name, ids, vocab_size)


def _too_long(inputs: Inputs, index: int, limit: int, count: str) -> ApiError:
    name = f"{inputs.field}[{index}]"
    whole = " with its query" if isinstance(inputs.items[index], Pair) else ""
    if inputs.truncate:
        problem = "cannot be cut to that: its query, prompt and special tokens take too much"
    else:
        problem = f"has {count}{whole}. Shorten it, or send `truncate_prompt_tokens`: -1"
    return context_exceeded(limit, f"`{name}` {problem}.", name)
