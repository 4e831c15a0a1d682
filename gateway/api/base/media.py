"""What the dialects share in reading the parts of a message that are not text."""

from typing import Any

from trunkline.gateway.errors import ApiError

IMAGE_PARTS = ("image_url", "input_image", "image")
OTHER_MEDIA_PARTS = ("input_audio", "file", "input_file")  # that a tool may return


def url_of(value: Any) -> str:
    """Clients write a URL bare or as `{"url": ...}`, whichever their dialect asks for."""
    url = value.get("url") if isinstance(value, dict) else value
    return url if isinstance(url, str) else ""


def unsupported_part(kind: str, field: str, param: str | None = None) -> ApiError:
    return ApiError(
        f"`{field}` has the type {kind[:100]!r}, which is not supported here. Messages hold "
        "text and, for a model that sees, images: no video, audio or files.",
        param=param or field,
        code="unsupported_value",
    )
