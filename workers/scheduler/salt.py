"""What a request's KV depends on beside its token ids, and how that enters its pages' hashes."""

from bisect import bisect_left
from typing import NamedTuple

from trunkline.shared.pages import PAGE_BYTES, PAGE_SIZE, PrefixHash, prefix_hash
from trunkline.workers.scheduler.plan import Ints

_MARK = b"\xff" * 4  # packed, no token is -1, so no text can pose as a mark


class Salt(NamedTuple):
    """A hash takes in `seed` first, and each mark just before the token at its position.

    So the pages before an image are shared with any other prompt, and those from its first token
    on only with prompts that have the very same image there.
    """

    seed: bytes
    marks: tuple[tuple[int, bytes], ...] = ()  # ascending: a position and a SHA-256

    def start(self) -> PrefixHash:
        return prefix_hash(self.seed)

    def pack(self, tokens: Ints, start: int, end: int) -> bytes:
        """What a hash takes in for these of a request's `tokens`."""
        if not self.marks:
            return tokens[start:end].tobytes()
        parts = []
        for at, digest in self.marks[self._before(start) : self._before(end)]:
            parts += [tokens[start:at].tobytes(), _MARK, digest]
            start = at
        return b"".join([*parts, tokens[start:end].tobytes()])

    def pages(self, tokens: Ints, first: int) -> list[bytes]:
        """`pack` for each full page from the `first` on."""
        if self.marks:
            ends = range((first + 1) * PAGE_SIZE, len(tokens) + 1, PAGE_SIZE)
            return [self.pack(tokens, end - PAGE_SIZE, end) for end in ends]
        whole = tokens[first * PAGE_SIZE : len(tokens) & -PAGE_SIZE].tobytes()
        return [whole[at : at + PAGE_BYTES] for at in range(0, len(whole), PAGE_BYTES)]

    def unmarked(self, tokens: Ints, start: int) -> Ints:
        """Those from `start` to the next mark."""
        later = self.marks and self.marks[self._before(start) :]
        return tokens[start : later[0][0] if later else None]

    def up_to(self, end: int) -> "Salt":
        """All that the tokens before `end` depend on."""
        return Salt(self.seed, self.marks[: self._before(end)])

    def _before(self, position: int) -> int:
        return bisect_left(self.marks, (position,))
