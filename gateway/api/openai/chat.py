"""POST /v1/chat/completions."""

from typing import Any

import orjson
from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.base.fields import UNSUPPORTED, screened, to_options, to_request
from trunkline.gateway.api.base.fold import Answer, fold
from trunkline.gateway.api.base.tools import InputReader
from trunkline.gateway.api.openai.conversation import to_conversation, to_reasoning
from trunkline.gateway.api.openai.envelope import (
    Envelope,
    apply_settings,
    encoded,
    ending,
    failure,
    logprob_entry,
    new_id,
)
from trunkline.gateway.api.openai.extras import Extras, with_default_routes, with_extras
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import (
    CallArguments,
    CallOpened,
    Ended,
    Event,
    Logprobs,
    Text,
    Thought,
    TokenLogprob,
)
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import Caller, Request
from trunkline.gateway.sampling import check_range
from trunkline.protocol.openai import ChatBody

_UNSUPPORTED = UNSUPPORTED | {
    "add_special_tokens": (False,),
    "audio": (),
    "chat_template": (),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "separate_reasoning": (True,),
    "web_search_options": (),
}
_ROLE = b'{"index":%d,"delta":{"role":"assistant","content":%b},"finish_reason":null}'
_TEXT = b'{"index":%d,"delta":{"content":%b},"finish_reason":null}'


async def serve(core: Core, exchange: Exchange) -> None:
    body, request = await exchange.read(read_request)
    apply_settings(body, core.settings)
    generation = await core.start(with_default_routes(request, body, core))
    extras = Extras.asked(body, generation, chat=True)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    envelope = Envelope(kind, core.model_of(generation), body, generation)
    if body.stream:
        await exchange.stream(generation, _Stream(envelope, body, request.options.n, extras))
        return
    answers = await fold(generation, extras.add if extras else None)

    def build() -> object:
        whole = envelope.whole([_choice(answer, body) for answer in answers])
        return extras.complete(whole) if extras else whole

    await exchange.reply_built(build, large=bool(body.logprobs or extras))


def read_request(fields: dict[str, Any], caller: Caller) -> tuple[ChatBody, Request]:
    fields = screened(fields, _UNSUPPORTED)
    if fields.get("input_ids") is not None and fields.get("messages") is None:
        fields = fields | {"messages": []}
    body = convert(fields, ChatBody)
    check_range("max_tokens", body.max_tokens, 1)
    check_range("max_completion_tokens", body.max_completion_tokens, 1)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    options = to_options(body, (body.top_logprobs or 0) if body.logprobs else None)
    options, images = with_extras(options, body), ImageSources()
    prompts, reasoning = (to_conversation(body, images),), to_reasoning(body)
    request = to_request(body, prompts, caller, options, reasoning, new_id("chatcmpl"))
    if images:
        if body.input_ids is not None:
            raise ApiError("Images need `messages` alone, without `input_ids`.", param="input_ids")
        refuse_unsupported(fields, {"mm_processor_kwargs": ({},)})
        request = replace(request, images=tuple(images))
    return body, request


class _Stream:
    def __init__(
        self, envelope: Envelope, body: ChatBody, choices: int, extras: Extras | None
    ) -> None:
        self._envelope = envelope
        self._extras = extras
        self._frame = envelope.frame
        self._body = body
        self._choices = choices
        self._logprobs: dict[int, list[TokenLogprob]] = {}  # waiting for their choice's next frame
        self._inputs: dict[int, InputReader | None] = {}  # of each choice's last call, if custom
        self.closing = envelope.closing
        self.failure = failure

    def opening(self) -> bytes:
        content = orjson.dumps(_no_content(self._body))
        return b"".join([self._frame(_ROLE % (index, content)) for index in range(self._choices)])

    def encode(self, events: list[Event]) -> bytes:
        frames, extras = [], self._extras
        for event in events:
            if extras:
                extras.add(event)
            if type(event) is Text and not (self._logprobs or extras):
                frames.append(self._frame(_TEXT % (event.choice, orjson.dumps(event.text))))
            elif isinstance(event, Logprobs):
                if self._body.logprobs and not event.of_prompt:
                    self._logprobs.setdefault(event.choice, []).extend(event.tokens)
            elif extras:
                own, beside = extras.take(event.choice, ended=isinstance(event, Ended))
                frames.append(self._envelope.frame_with(self._chunk(event) | own, beside))
            else:
                frames.append(self._frame(orjson.dumps(self._chunk(event))))
        return b"".join(frames)

    def _chunk(self, event: Event) -> dict[str, Any]:
        chunk = {"index": event.choice, "delta": self._delta(event), "finish_reason": None}
        if tokens := self._logprobs.pop(event.choice, None):
            chunk["logprobs"] = _logprobs(tokens, self._body)
        return chunk | ending(event) if isinstance(event, Ended) else chunk

    def _delta(self, event: Event) -> dict[str, Any]:
        match event:
            case Text():
                return {"content": event.text}
            case Thought():
                return {"reasoning_content": event.text, "reasoning": event.text}
            case CallOpened():
                call = _call(event.id, event.name, "", self._body)
                self._inputs[event.choice] = InputReader() if "custom" in call else None
            case CallArguments() if reader := self._inputs[event.choice]:
                call = {"custom": {"input": reader.feed(event.text)}}
            case CallArguments():
                call = {"function": {"arguments": event.text}}
            case _:
                return {}
        return {"tool_calls": [{"index": event.index, **call}]}


def _choice(answer: Answer, body: ChatBody) -> dict[str, Any]:
    content = answer.text or _no_content(body)
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if answer.thought:
        message["reasoning_content"] = message["reasoning"] = answer.thought
    if answer.calls:
        message["tool_calls"] = [_call(c.id, c.name, c.arguments, body) for c in answer.calls]
    logprobs = _logprobs(answer.logprobs, body) if body.logprobs else None
    ended = answer.ended
    return {"index": ended.choice, "message": message, "logprobs": logprobs, **ending(ended)}


def _no_content(body: ChatBody) -> str | None:
    """An answer of calls alone has null content, and a stream must open as it would end."""
    return None if body.tools else ""


def _call(id_: str, name: str, arguments: str, body: ChatBody) -> dict[str, Any]:
    if any(t.custom and not t.function and t.custom.name == name for t in body.tools or ()):
        text = InputReader().feed(arguments)
        return {"id": id_, "type": "custom", "custom": {"name": name, "input": text}}
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(tokens: list[TokenLogprob], body: ChatBody) -> dict[str, Any]:
    by_id = body.return_tokens_as_token_ids
    content = [encoded(logprob_entry(token, by_id)) for token in tokens]
    return {"content": content, "refusal": None}
