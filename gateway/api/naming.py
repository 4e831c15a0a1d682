"""Makes an error name a field as the client's dialect does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from gateway.errors import ApiError

T = TypeVar("T")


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
        raise ApiError(message, status=error.status, param=param, code=error.code) from None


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
