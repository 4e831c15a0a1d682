"""Errors as clients see them: each dialect's shape, and its own names for the fields."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from trunkline.gateway.errors import ApiError

T = TypeVar("T")
ErrorShape = Callable[[ApiError], dict[str, Any]]

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    408: "timeout_error",
    429: "rate_limit_error",
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def openai_error(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: ApiError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = ANTHROPIC_TYPES.get(error.status, usual)
    message = error.message
    if error.code == "context_length_exceeded":
        # Anthropic's clients shorten their history when they see these words.
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """The core speaks of chat's fields. `names` maps those to the dialect's own."""
    try:
        yield
    except ApiError as error:
        message = error.message
        for old, new in names.items():
            message = message.replace(f"`{old}`", f"`{new}`")
        param = error.param and names.get(error.param, error.param)
        raise ApiError(
            message,
            status=error.status,
            param=param,
            code=error.code,
            retry_after=error.retry_after,
        ) from None


def required(value: T | None, field: str) -> T:
    if value is None:
        raise ApiError(f"`{field}` is required.", param=field)
    return value


def unsupported_type(kind: str, field: str, supported: str) -> ApiError:
    return ApiError(
        f"`{field}` has the type {kind[:100]!r}, which is not supported. This server takes "
        f"{supported}.",
        param=field,
        code="unsupported_value",
    )
