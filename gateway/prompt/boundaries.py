"""Finds a job's `boundaries`, where a model with recurrent state keeps snapshots.

The template is probed once for each way in which a conversation ends, and a system prompt is
rendered apart once, not for each request.
"""

import asyncio
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import has_mark
from trunkline.gateway.prompt.branches import QUESTION, Branches, learn_branches
from trunkline.gateway.prompt.probes import PROBE_TOOLS, Render
from trunkline.gateway.prompt.tokens import ID_BYTES, TokenCache
from trunkline.gateway.request import Conversation, Message
from trunkline.shared.fair_threads import FairThreads

_ENTRIES = 4096
_SWITCH_CHARACTERS = 32  # a longer variable of the template is content, such as documents
_FRESH_SECONDS = 600  # a template may write the date

T = TypeVar("T")


class BoundaryFinder:
    def __init__(
        self, render: Render, tokenizer: Tokenizer, cache: TokenCache, threads: FairThreads
    ) -> None:
        self._render, self._tokenizer, self._cache = render, tokenizer, cache
        self._threads = threads
        self._added = frozenset(tokenizer.get_added_tokens_decoder())
        self._branches: OrderedDict[int, asyncio.Future[Branches]] = OrderedDict()
        self._asked: OrderedDict[int, asyncio.Future[int]] = OrderedDict()

    async def find(
        self, conversation: Conversation, tokens: bytes, question_end: int, salt: bytes, user: str
    ) -> tuple[int, ...]:
        """`tokens` are its prompt, of which `question_end` go through its last user message."""
        leading = takewhile(lambda m: m.role in ("system", "developer"), conversation.messages)
        opening = tuple(leading)
        shape = _shape(conversation, opening), len(conversation.messages) <= len(opening) + 1
        first = replace(conversation, messages=(*opening, QUESTION))
        first = replace(first, continue_final_message=False, add_generation_prompt=True)

        def learn() -> asyncio.Future[Branches]:
            arguments = self._tokenize, self._added, *shape
            return asyncio.wrap_future(self._threads.submit(user, learn_branches, *arguments))

        def count() -> asyncio.Future[int]:
            return asyncio.create_task(self._count(first, salt, user))

        branches = await _once(self._branches, hash(msgspec.json.encode(shape)), learn)
        # By salt, as timing reveals a hit.
        key = hash((salt, msgspec.json.encode(first), time.time() // _FRESH_SECONDS))
        places = []
        if not any(has_mark(message.content) for message in opening):  # whose tokens it lacks
            places.append(await _once(self._asked, key, count) - branches.question_tokens)
        places += [branch.find(tokens) for branch in branches.later]
        if branches.before_loop and question_end:
            places.append(branches.before_loop.find_after(tokens, question_end))
        most = len(tokens) // ID_BYTES - 1  # another choice of this request must compute a token
        return tuple(sorted({at for place in places if (at := min(place, most)) > 0}))

    async def _count(self, conversation: Conversation, salt: bytes, user: str) -> int:
        text = await asyncio.wrap_future(self._threads.submit(user, self._text, conversation))
        pieces = await self._cache.encode(self._cache.split(text), len(text), salt)
        return sum(map(len, pieces)) // ID_BYTES

    def _tokenize(self, conversation: Conversation) -> bytes:
        encoding = self._tokenizer.encode(self._text(conversation), add_special_tokens=False)
        return array("i", encoding.ids).tobytes()

    def _text(self, conversation: Conversation) -> str:
        try:
            return self._render(conversation)
        except ApiError:
            return ""


def _shape(conversation: Conversation, opening: tuple[Message, ...]) -> Conversation:
    switches = {
        name: value
        for name, value in conversation.template_kwargs.items()
        if not isinstance(value, list | dict) and len(str(value)) <= _SWITCH_CHARACTERS
    }
    return Conversation(
        tuple(Message(m.role, "Probe") for m in (*opening[:1], conversation.messages[-1])),
        PROBE_TOOLS if conversation.tools else (),
        template_kwargs=switches,
        continue_final_message=conversation.continue_final_message,
        add_generation_prompt=conversation.add_generation_prompt,
    )


async def _once(
    entries: OrderedDict[int, asyncio.Future[T]], key: int, start: Callable[[], asyncio.Future[T]]
) -> T:
    if key not in entries:
        if len(entries) >= _ENTRIES:
            entries.popitem(last=False)
        entries[key] = start()
    entries.move_to_end(key)
    return await asyncio.shield(entries[key])  # other requests may be waiting for it
