"""Makes a conversation, a text or a list of ids into the prompt that a worker gets."""

import asyncio
from array import array

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.threads import ThreadsByKey
from trunkline.gateway.prompt.boundaries import BoundaryFinder
from trunkline.gateway.prompt.escape import MARK, Escaper
from trunkline.gateway.prompt.files import ModelFiles
from trunkline.gateway.prompt.history import render
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.prompt.tokens import ID_BYTES, TokenCache, refuse_hopeless
from trunkline.gateway.request import Conversation, Request
from trunkline.gateway.structure.structure import AnswerPlan, Structure
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings import Settings

MAX_MESSAGES = 16384
_THREADS = 4
_TAIL_CHARACTERS = 200
_INLINE_MESSAGES = 128
_INLINE_SCHEMA_BYTES = 16384


class Prompt(Struct):
    tokens: bytes  # packed int32
    plan: AnswerPlan
    continues: bool = True  # the answer goes on from the prompt's text, not after a turn's header
    system_tokens: int = 0  # through the system message and tools
    first_turn_tokens: int = 0  # through the first user message
    boundaries: tuple[int, ...] = ()  # as in a `Job`

    def __len__(self) -> int:
        return len(self.tokens) // ID_BYTES

    def ids(self) -> "memoryview[int]":
        return memoryview(self.tokens).cast("i")


class PromptBuilder:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        tokenizer = files.tokenizer
        self._threads = ThreadsByKey(2 * _THREADS, _THREADS, "prompt")
        self._renderers = FairThreads(_THREADS, 1, "render")  # more would only share the GIL
        self._escaper = Escaper(tokenizer) if settings.api.escape_special_tokens else None
        defaults = settings.api.default_chat_template_kwargs
        self._template = ChatTemplate(files.templates, files.named_tokens, defaults)
        source, sample = self._template.source, self._template.sample
        self._structure = Structure(settings.structure, source, tokenizer, defaults, sample)
        self.eos_ids = (*files.eos_ids, *self._structure.stop_ids)
        markup = " ".join([*files.templates.values(), *files.named_tokens.values()])
        capacity = settings.api.token_cache_mb * 2**20
        self._cache = TokenCache(tokenizer, markup, capacity, self._threads)
        self._opening, self._closing = _added_around_text(tokenizer)
        self._boundaries = BoundaryFinder(self._text, tokenizer, self._cache, self._renderers)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._renderers.close()

    async def build(
        self,
        request: Request,
        source: Conversation | str | list[int],
        limit: int,
        salt: bytes,
        *,
        with_boundaries: bool = False,
    ) -> Prompt:
        """Raises `TooManyTokens` for text far over `limit`. The caller checks the exact length."""
        conversation = source if isinstance(source, Conversation) else None
        if conversation is not None:
            # A template may leave out much of a past answer: its reasoning.
            asked = [len(m.content) for m in conversation.messages if m.role != "assistant"]
            refuse_hopeless(sum(asked), limit)
        large = _is_large(request, conversation)
        if large or self._structure.is_new(request, conversation):
            user = request.caller.share, large  # nor does a key's small request wait for its large
            rendering = self._renderers.submit(user, self._render, request, source)
            text, plan, adapted = await asyncio.wrap_future(rendering)
        else:
            text, plan, adapted = self._render(request, source)
        if isinstance(source, list):
            return Prompt(array("i", source).tobytes(), plan)
        if isinstance(source, str):
            tokens = await self.encode(text, limit, salt, request.options.add_special_tokens)
            return Prompt(tokens, plan)
        segments = self._cache.split(text)
        pieces = await self._cache.encode(segments, limit, salt)
        system, first_turn = _first_turn(source, segments, pieces)
        prompt = Prompt(b"".join(pieces), plan, source.continue_final_message, system, first_turn)
        if with_boundaries and adapted and len(prompt) <= limit:
            question_end = _last_question(source, segments, pieces)
            prompt.boundaries = await self._boundaries.find(
                adapted, prompt.tokens, question_end, salt, request.caller.share
            )
        return prompt

    async def encode(self, text: str, limit: int, salt: bytes, add_special: bool) -> bytes:
        tokens = b"".join(await self._cache.encode(self._cache.split(text), limit, salt))
        if not add_special:
            return tokens
        # A client that rendered the template itself has already written the BOS.
        opening = b"" if tokens.startswith(self._opening) else self._opening
        return opening + tokens + self._closing

    def _render(
        self, request: Request, source: Conversation | str | list[int]
    ) -> tuple[str, AnswerPlan, Conversation | None]:
        """The conversation that it returns is the one that was rendered."""
        if not isinstance(source, Conversation):
            text = source if isinstance(source, str) else ""
            return text, self._structure.plan(request, None, text[-_TAIL_CHARACTERS:]), None
        if len(source.messages) > MAX_MESSAGES:
            raise ApiError(f"`messages` may hold at most {MAX_MESSAGES:,}.", param="messages")
        conversation = source if self._escaper is None else self._escaper.escape(source)
        conversation = self._structure.adapt(conversation, request.reasoning)
        text = self._text(conversation)
        tail = text[-_TAIL_CHARACTERS:].replace(MARK, "")
        return text, self._structure.plan(request, source, tail), conversation

    def _text(self, conversation: Conversation) -> str:
        return render(conversation, self._template, self._structure.form)


def _is_large(request: Request, source: Conversation | None) -> bool:
    """Whether rendering and planning might take long enough to pause other streams."""
    parts: list[object] = [request.format]
    if source is not None:
        if len(source.messages) > _INLINE_MESSAGES:
            return True
        parts += source.tools, source.template_kwargs, [m.calls for m in source.messages]
    return len(msgspec.json.encode(parts)) > _INLINE_SCHEMA_BYTES


def _first_turn(
    conversation: Conversation, segments: list[str], pieces: list[bytes]
) -> tuple[int, int]:
    """The token counts before and through the segment that ends with the first user message."""
    question = next((m.content.strip() for m in conversation.messages if m.role == "user"), "")
    # The template's own preamble is no sign that two requests belong together.
    has_system = bool(conversation.tools) or conversation.messages[0].role != "user"
    before = 0
    for segment, piece in zip(segments, pieces, strict=True):
        through = before + len(piece) // ID_BYTES
        if question and segment.rstrip().endswith(question):
            return before if has_system else 0, through
        before = through
    return 0, 0


def _last_question(conversation: Conversation, segments: list[str], pieces: list[bytes]) -> int:
    """The token count through the segment that ends with the last user message."""
    asked = (m.content.strip() for m in reversed(conversation.messages) if m.role == "user")
    if question := next(asked, ""):
        for count in range(len(segments), 0, -1):
            if segments[count - 1].rstrip().endswith(question):
                return sum(map(len, pieces[:count])) // ID_BYTES
    return 0


def _added_around_text(tokenizer: Tokenizer) -> tuple[bytes, bytes]:
    """The packed ids that the tokenizer's post-processor puts before and after any text."""
    encoding = tokenizer.encode("a", add_special_tokens=True)
    own = [k for k, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
    ids = array("i", encoding.ids)
    return ids[: own[0]].tobytes(), ids[own[-1] + 1 :].tobytes()
