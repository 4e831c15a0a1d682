"""Makes a conversation, a text or a list of ids into the prompt that a worker gets."""

import asyncio
from array import array
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.processors.base import Layout, Processor
from trunkline.gateway.limits.threads import ThreadsByKey
from trunkline.gateway.prompt.boundaries import BoundaryFinder
from trunkline.gateway.prompt.escape import MARK, Escaper
from trunkline.gateway.prompt.files import ModelFiles
from trunkline.gateway.prompt.history import render
from trunkline.gateway.prompt.placeholders import Placeholders, Span
from trunkline.gateway.prompt.segments import Segments
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.prompt.tokens import ID_BYTES, TokenCache, TooManyTokens, refuse_hopeless
from trunkline.gateway.request import Conversation, Request
from trunkline.gateway.structure.structure import AnswerPlan, Structure
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings import Settings

MAX_MESSAGES = 16384
MAX_BAD_WORD_TOKENS, MAX_BAD_TOKENS = 32, 16384  # of one word, and of all
_THREADS = 4
_TAIL_CHARACTERS, _TAIL_TOKENS = 200, 64
_INLINE_MESSAGES = 128
_INLINE_SCHEMA_BYTES = 16384


class Prompt(Struct):
    tokens: bytes  # packed int32
    plan: AnswerPlan
    continues: bool = True  # the answer goes on from the prompt's text, not after a turn's header
    system_tokens: int = 0  # through the system message and tools
    first_turn_tokens: int = 0  # through the first user message
    boundaries: tuple[int, ...] = ()  # as in a `Job`
    images: tuple[Span, ...] = ()  # in order

    def __len__(self) -> int:
        return len(self.tokens) // ID_BYTES

    def ids(self) -> "memoryview[int]":
        return memoryview(self.tokens).cast("i")

    def last(self, count: int) -> "Prompt":
        """Cut to its last `count` tokens."""
        if (cut := len(self) - count) <= 0:
            return self
        if self.images and self.images[0].start < cut:
            message = "`truncate_prompt_tokens` would cut an image; send fewer, or keep more."
            raise ApiError(message, param="truncate_prompt_tokens")
        return Prompt(
            self.tokens[cut * ID_BYTES :],
            self.plan,
            self.continues,
            boundaries=tuple(at - cut for at in self.boundaries if at > cut),
            images=tuple(Span(k, start - cut, end - cut) for k, start, end in self.images),
        )


class PromptBuilder:
    def __init__(
        self, files: ModelFiles, settings: Settings, processor: Processor | None = None
    ) -> None:
        self._tokenizer = tokenizer = files.tokenizer
        self._threads = ThreadsByKey(2 * _THREADS, _THREADS, "prompt")
        self._renderers = FairThreads(_THREADS, 1, "render")  # more would only share the GIL
        self._escaper = Escaper(tokenizer) if settings.api.escape_special_tokens else None
        defaults = settings.api.default_chat_template_kwargs
        self._template = ChatTemplate(files.templates, files.named_tokens, defaults, processor)
        self._placeholders = processor and Placeholders(processor, tokenizer)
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
        layouts: Sequence[Layout] = (),
    ) -> Prompt:
        """Raises `TooManyTokens` for text far over `limit`. The caller checks the exact length.

        `layouts` are those of the request's images.
        """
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
        if conversation and conversation.input_ids is not None:
            ids = array("i", conversation.input_ids).tobytes()
            return Prompt(ids, plan, conversation.continue_final_message)
        cut = await self._tokenize(text, request, layouts, limit, salt, by_hand=not conversation)
        if isinstance(source, str):
            return self._plain(cut, plan, request.options.add_special_tokens, with_boundaries)
        tokens, continues = b"".join(cut.pieces), source.continue_final_message
        prompt = Prompt(tokens, plan, continues, *cut.first_turn(source), images=cut.images)
        if with_boundaries and adapted and len(prompt) <= limit:
            found = await self._boundaries.find(
                adapted, tokens, cut.last_question(source), salt, request.caller.share
            )
            prompt.boundaries = _with_last_image(found, prompt)
        return prompt

    async def bad_words(self, words: Sequence[str], salt: bytes) -> tuple[tuple[int, ...], ...]:
        """The tokens of each, as it is spelled at the start of a text and after a space."""
        texts = [space + word.lstrip() for word in words for space in ("", " ")]
        try:
            pieces = dict.fromkeys(await self._cache.encode(texts, MAX_BAD_TOKENS, salt))
            lengths = [len(piece) // ID_BYTES for piece in pieces]
            if max(lengths, default=0) > MAX_BAD_WORD_TOKENS or sum(lengths) > MAX_BAD_TOKENS:
                raise TooManyTokens
        except TooManyTokens:
            raise ApiError(
                f"Each of `bad_words` may have {MAX_BAD_WORD_TOKENS} tokens, and all of them "
                f"{MAX_BAD_TOKENS:,}, counted with and without a leading space.",
                param="bad_words",
            ) from None
        return tuple(tuple(memoryview(piece).cast("i")) for piece in pieces if piece)

    async def _tokenize(
        self,
        text: str,
        request: Request,
        layouts: Sequence[Layout],
        limit: int,
        salt: bytes,
        by_hand: bool,
    ) -> Segments:
        """A text `by_hand` has placeholders, and one from the template has marks."""
        placeholders = self._placeholders if layouts else None
        places: dict[int, int] = {}
        if placeholders:
            text = placeholders.marked(text, request.images) if by_hand else text
            text, places = placeholders.opened(text, request.images, layouts)
        texts = self._cache.split(text, places)
        pieces = await self._cache.encode(texts, limit, salt)
        spans = placeholders.fill(texts, pieces, places, layouts) if placeholders else ()
        return Segments(texts, pieces, spans)

    def _plain(
        self, cut: Segments, plan: AnswerPlan, add_special: bool, with_boundaries: bool
    ) -> Prompt:
        prompt = Prompt(b"".join(cut.pieces), plan, images=cut.images)
        if add_special:
            # A client that rendered the template itself has already written the BOS.
            opening = b"" if prompt.tokens.startswith(self._opening) else self._opening
            prompt.tokens, moved = opening + prompt.tokens + self._closing, len(opening) // ID_BYTES
            prompt.images = tuple(
                Span(k, start + moved, end + moved) for k, start, end in cut.images
            )
        if with_boundaries and prompt.images:
            prompt.boundaries = _with_last_image((len(prompt) - 1,), prompt)
        return prompt

    def _render(
        self, request: Request, source: Conversation | str | list[int]
    ) -> tuple[str, AnswerPlan, Conversation | None]:
        """The conversation that it returns is the one that was rendered."""
        if not isinstance(source, Conversation):
            text = source if isinstance(source, str) else ""
            return text, self._structure.plan(request, None, text[-_TAIL_CHARACTERS:]), None
        if source.input_ids is not None:
            tail = self._tokenizer.decode(source.input_ids[-_TAIL_TOKENS:], False)
            return "", self._structure.plan(request, source, tail[-_TAIL_CHARACTERS:]), None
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


def _with_last_image(boundaries: tuple[int, ...], prompt: Prompt) -> tuple[int, ...]:
    """Another question about the same images parts from this prompt just after them."""
    ends = [span.end for span in prompt.images[-1:] if span.end < len(prompt)]
    return tuple(sorted({*boundaries, *ends}))


def _added_around_text(tokenizer: Tokenizer) -> tuple[bytes, bytes]:
    """The packed ids that the tokenizer's post-processor puts before and after any text."""
    encoding = tokenizer.encode("a", add_special_tokens=True)
    own = [k for k, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
    ids = array("i", encoding.ids)
    return ids[: own[0]].tobytes(), ids[own[-1] + 1 :].tobytes()
