"""What OpenAI's stored objects have in common: metadata, and lists in pages."""

from typing import Any

from trunkline.gateway.errors import ApiError


def check_metadata(metadata: dict[str, str]) -> None:
    if len(metadata) > 16 or any(len(k) > 64 or len(v) > 512 for k, v in metadata.items()):
        raise ApiError(
            "`metadata` holds at most 16 pairs, with keys of up to 64 characters and values of up "
            "to 512.",
            param="metadata",
        )


def list_page(objects: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """`objects` holds more than `limit` if another page follows."""
    page = objects[:limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(objects) > limit,
    }
