"""OpenAI's shape for an error."""

from collections.abc import Callable
from typing import Any

from gateway.errors import ApiError

ErrorShape = Callable[[ApiError], dict[str, Any]]

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    408: "timeout_error",
    429: "rate_limit_error",
}


def openai_error(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
