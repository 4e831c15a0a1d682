"""A cache group: layers that share a page table. The pages of all groups come from one pool."""

from dataclasses import dataclass

from trunkline.shared.pages import PAGE_SIZE

DIGEST_BYTES = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Without a window its cached pages form a tree. With one, each stands alone."""

    index: int
    window: int | None

    def first(self, page: int) -> int:
        """The earliest of a request's pages that any token from `page` on can see."""
        return 0 if self.window is None else max(page - pages_for(self.window - 1), 0)

    def peak(self, pages: int, step_tokens: int) -> int:
        """How many of a request's `pages` it holds at once."""
        if self.window is None:
            return pages
        return min(pages, pages_for(self.window - 1) + pages_for(step_tokens) + 2)

    def name(self, digest: bytes) -> bytes:
        """Of this group's page, given the hash of the tokens up to its end."""
        return page_name(digest, self.index)


def page_name(digest: bytes, group: int) -> bytes:
    return digest + bytes([group]) if group else digest


def split_name(name: bytes) -> tuple[bytes, int]:
    """The inverse of `page_name`."""
    return name[:DIGEST_BYTES], int.from_bytes(name[DIGEST_BYTES:])
