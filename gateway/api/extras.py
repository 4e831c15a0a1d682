"""The sampling fields and the extras that Responses and Messages take under chat's names."""

from typing import Any

from msgspec.structs import replace

from gateway.api.body import convert, refuse_unsupported
from gateway.api.openai.fields import UNSUPPORTED, to_options, to_request
from gateway.errors import ApiError
from gateway.request import Caller, Format, Reasoning, Request
from protocol.openai import GenerationBody

_UNSUPPORTED = UNSUPPORTED | {"n": (1,)}


def base_request(
    fields: dict[str, Any], caller: Caller, asked: Format | None, reasoning: Reasoning
) -> Request:
    """A request for one answer, still without its prompt. `asked` is the dialect's own format."""
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, GenerationBody)
    request = to_request(body, (), caller, to_options(body, None), reasoning)
    if asked and request.format:
        raise ApiError(
            f"`{asked.field}` and `{request.format.field}` both shape the answer; send one.",
            param=asked.field,
        )
    return replace(request, format=asked or request.format)
