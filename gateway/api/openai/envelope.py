"""What surrounds the choices of a chat or completions answer, streamed or not."""

import os
import time
from typing import Any

import orjson

from trunkline.gateway.api.base.errors import openai_error
from trunkline.gateway.api.base.exchange import frame
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Ended, TokenLogprob
from trunkline.gateway.generation import Generation
from trunkline.protocol.openai import GenerationBody, StreamOptions
from trunkline.shared.settings.api import ApiSettings

DONE = b"data: [DONE]\n\n"


class Envelope:
    """A stream's frames differ only in their choice, so the rest is encoded once."""

    def __init__(self, kind: str, model: str, body: GenerationBody, generation: Generation) -> None:
        self._fields = {
            "id": generation.request.name,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._usage = generation.usage
        options = body.stream_options
        self._usage_last = bool(options and options.include_usage)
        self._usage_always = bool(options and options.continuous_usage_stats)
        self._head = b'data: %b,"choices":[' % orjson.dumps(self._fields)[:-1]
        self._tail = b'],"usage":null}\n\n' if self._usage_last else b"]}\n\n"

    def whole(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        answer = {**self._fields, "choices": choices, "usage": self._counts()}
        if version := choices[-1].get("weight_version"):  # where SGLang has it
            answer["metadata"] = {"weight_version": version}
        return answer

    def frame(self, choice: bytes) -> bytes:
        return self._head + choice + (self._usage_tail() if self._usage_always else self._tail)

    def frame_with(self, choice: dict[str, Any], beside: dict[str, Any]) -> bytes:
        """`beside` has more fields for the frame itself."""
        data = self.frame(orjson.dumps(choice))
        return b"%b,%b\n\n" % (data[:-3], orjson.dumps(beside)[1:]) if beside else data

    def closing(self) -> bytes:
        return self._head + self._usage_tail() + DONE if self._usage_last else DONE

    def _usage_tail(self) -> bytes:
        return b'],"usage":%b}\n\n' % orjson.dumps(self._counts())

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def apply_settings(body: GenerationBody, settings: ApiSettings) -> None:
    """Write into a body what the operator has chosen of an answer's form."""
    if settings.enable_force_include_usage:
        body.stream_options = body.stream_options or StreamOptions()
        body.stream_options.include_usage = True
    if body.return_tokens_as_token_ids is None:
        body.return_tokens_as_token_ids = settings.return_tokens_as_token_ids


def new_id(prefix: str) -> str:
    """An answer's id is its request's name, so that a client can abort it by what it has read."""
    return f"{prefix}-{os.urandom(12).hex()}"


def failure(error: ApiError) -> bytes:
    """The last frames of a stream that failed after its headers."""
    return frame(openai_error(error)) + DONE


def ending(ended: Ended) -> dict[str, Any]:
    """How a choice ended. SGLang's name for what stopped it is `matched_stop`."""
    return {"finish_reason": ended.reason, "matched_stop": ended.matched_stop, **ended.all_versions}


def encoded(value: Any) -> orjson.Fragment:
    """One of the many parts of a large reply, which then takes less memory and is only copied."""
    return orjson.Fragment(bytes(memoryview(orjson.dumps(value))))  # without its spare capacity


def logprob_entry(token: TokenLogprob, by_id: bool | None = False) -> dict[str, Any]:
    """A token with its alternatives, as chat and Responses list them."""

    def entry(one: TokenLogprob) -> dict[str, Any]:
        return {"token": token_name(one, by_id), "logprob": one.value, "bytes": list(one.data)}

    return entry(token) | {"top_logprobs": list(map(entry, token.top))}


def token_name(token: TokenLogprob, by_id: bool | None) -> str:
    """Part of a character is spelled as OpenAI spells it, so that distinct tokens stay distinct."""
    if by_id or not token.data:
        return f"token_id:{token.id}"
    try:
        return token.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)
