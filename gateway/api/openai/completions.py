"""POST /v1/completions."""

from codecs import utf_8_decode
from typing import Any

import orjson
from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.base.fields import UNSUPPORTED, screened, to_options, to_request
from trunkline.gateway.api.base.fold import fold
from trunkline.gateway.api.openai.envelope import (
    Envelope,
    apply_settings,
    encoded,
    ending,
    failure,
    new_id,
    token_name,
)
from trunkline.gateway.api.openai.extras import Extras, with_default_routes, with_extras
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Ended, Event, Logprobs, Text, TokenLogprob
from trunkline.gateway.generation import Generation
from trunkline.gateway.request import Caller, Reasoning, Request
from trunkline.protocol.openai import CompletionBody

_UNSUPPORTED = UNSUPPORTED | {"suffix": ("",)}
_DEFAULT_MAX_TOKENS = 16
_TEXT = b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}'


async def serve(core: Core, exchange: Exchange) -> None:
    body, request = await exchange.read(read_request)
    apply_settings(body, core.settings)
    with await core.start(with_default_routes(request, body, core)) as generation:
        extras = Extras.asked(body, generation, chat=False)
        echoes = await _echoes(core, generation) if body.echo else []
        exchange.hold(sum(map(len, echoes)) * request.options.n)
        envelope = Envelope("text_completion", core.model_of(generation), body, generation)
        hidden = core.decoder.special if request.options.skip_special_tokens else frozenset()
        choices = [
            _Choice(k, echoes[k // request.options.n] if echoes else "", body, hidden)
            for k in range(len(generation.choices))
        ]
        if body.stream:
            await exchange.stream(generation, _Stream(envelope, choices, extras))
            return
        answers = await fold(generation, extras.add if extras else None)
    for choice, answer in zip(choices, answers, strict=True):
        choice.add(answer.prompt_logprobs, of_prompt=True)
        choice.add(answer.logprobs, of_prompt=False)
    parts = (choices[a.ended.choice].take(a.text) | ending(a.ended) for a in answers)

    def build() -> object:
        whole = envelope.whole(list(parts))
        return extras.complete(whole) if extras else whole

    await exchange.reply_built(build, large=bool(choices[0].wants_logprobs or extras))


def read_request(fields: dict[str, Any], caller: Caller) -> tuple[CompletionBody, Request]:
    fields = screened(fields, _UNSUPPORTED)
    if (ids := fields.get("input_ids")) is not None:
        if fields.get("prompt"):
            raise ApiError("Send either `prompt` or `input_ids`.", param="input_ids")
        fields = fields | {"prompt": convert(ids, list[int], "input_ids")}
    body = convert(fields, CompletionBody)
    logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    options = replace(
        to_options(body, logprobs),
        prompt_logprobs=bool(body.echo) and logprobs is not None,
        add_special_tokens=body.add_special_tokens is not False,
    )
    options = with_extras(options, body)
    if options.max_tokens is None:
        length = max(_DEFAULT_MAX_TOKENS, options.min_tokens)
        options = replace(options, max_tokens=length, fit_context=True)
    return body, to_request(
        body, _prompts(body.prompt), caller, options, Reasoning(), new_id("cmpl")
    )


def _prompts(prompt: str | list[Any]) -> tuple[str | list[int], ...]:
    if isinstance(prompt, str):
        return (prompt,)
    if not prompt or isinstance(prompt[0], str):
        return tuple(convert(prompt, list[str], "prompt"))
    if isinstance(prompt[0], list):
        return tuple(convert(prompt, list[list[int]], "prompt"))
    return (convert(prompt, list[int], "prompt"),)


async def _echoes(core: Core, generation: Generation) -> list[str]:
    request, options = generation.request, generation.request.options
    skip = options.skip_special_tokens
    return [
        prompt
        if isinstance(prompt, str) and not options.truncate_prompt
        else await core.decode(first.prompt.ids().tolist(), skip_special=skip)
        for prompt, first in zip(request.prompts, generation.choices[:: options.n], strict=True)
    ]


class _Choice:
    """Builds a choice's JSON, whole or piece by piece."""

    def __init__(self, index: int, echo: str, body: CompletionBody, hidden: frozenset[int]) -> None:
        self.echo = echo  # until it has been sent
        self.logprobs: list[TokenLogprob] = []  # likewise
        self.wants_logprobs = body.logprobs is not None and body.logprobs is not False
        self._scores_echo = bool(body.echo)
        self._width = int(body.logprobs or 0)
        self._index = index
        self._by_id = body.return_tokens_as_token_ids
        self._hidden = hidden
        self._offset = 0  # characters that the tokens so far have completed
        self._partial = b""

    def add(self, tokens: list[TokenLogprob], *, of_prompt: bool) -> None:
        if self._scores_echo or not of_prompt:
            self.logprobs += tokens

    def take(self, text: str) -> dict[str, Any]:
        text, self.echo = self.echo + text, ""
        tokens, self.logprobs = self.logprobs, []
        logprobs = self._columns(tokens) if self.wants_logprobs else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _columns(self, tokens: list[TokenLogprob]) -> dict[str, Any]:
        by_id, width = self._by_id, self._width
        return {
            "tokens": [token_name(token, by_id) for token in tokens],
            "token_logprobs": [token.value for token in tokens],
            "top_logprobs": [
                None
                if token.value is None
                else encoded({token_name(t, by_id): t.value for t in (*token.top[:width], token)})
                for token in tokens
            ],
            "text_offset": list(map(self._advance, tokens)),
        }

    def _advance(self, token: TokenLogprob) -> int:
        offset = self._offset
        if token.id not in self._hidden:
            data = self._partial + token.data
            text, used = utf_8_decode(data, "replace", False)
            self._offset, self._partial = offset + len(text), data[used:]
        return offset


class _Stream:
    def __init__(self, envelope: Envelope, choices: list[_Choice], extras: Extras | None) -> None:
        self._envelope = envelope
        self._extras = extras
        self._frame = envelope.frame
        self._choices = choices
        self.closing = envelope.closing
        self.failure = failure

    def opening(self) -> bytes:
        return b""

    def encode(self, events: list[Event]) -> bytes:
        frames, extras = [], self._extras
        for event in events:
            choice = self._choices[event.choice]
            if extras:
                extras.add(event)
            if isinstance(event, Text):
                if choice.echo or choice.wants_logprobs or extras:
                    frames.append(self._full_frame(choice.take(event.text), ended=False))
                else:
                    frames.append(self._frame(_TEXT % (event.choice, orjson.dumps(event.text))))
            elif isinstance(event, Logprobs):
                choice.add(event.tokens, of_prompt=event.of_prompt)
            elif isinstance(event, Ended):
                frames.append(self._full_frame(choice.take("") | ending(event), ended=True))
        return b"".join(frames)

    def _full_frame(self, choice: dict[str, Any], *, ended: bool) -> bytes:
        own, beside = self._extras.take(choice["index"], ended=ended) if self._extras else ({}, {})
        return self._envelope.frame_with(choice | own, beside)
