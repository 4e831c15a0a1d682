"""How large a worker is."""

from dataclasses import dataclass
from functools import cached_property

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.groups import CacheGroup, pages_for

MOST_STEP_TOKENS = 32_768


@dataclass(frozen=True)
class Limits:
    rows: int
    pages: int
    context_length: int  # so short that any request fits in the pages, alone
    step_tokens: int
    queued_requests: int
    queued_tokens: int
    prefix_cache: bool = True
    tile_tokens: int = 1  # a large step costs as much as if it were padded to a multiple of this
    draft_depth: int = 0  # the most drafts of one request in a step; less than a page
    cheap_tokens: int = 0  # drafts may fill a step up to this size, which costs little more than 1
    windows: tuple[int | None, ...] = (None,)  # of each cache group; those with none come first
    state_pages: int = 0  # for a row's recurrent state. A model that has some has one group
    stages: int = 1  # of its pipeline: so many steps may be launched before the first is sampled

    @cached_property
    def groups(self) -> tuple[CacheGroup, ...]:
        return tuple(CacheGroup(*each) for each in enumerate(self.windows))

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """A page table for each group, and then one for the states."""
        width = max(pages_for(self.context_length), self.state_pages)
        return len(self.windows) + bool(self.state_pages), self.rows, width

    def snapshot_pages(self, tokens: int) -> int:
        """Of the snapshot after so many: the state, and the KV page within which they end."""
        return self.state_pages + bool(tokens % PAGE_SIZE) if tokens and self.state_pages else 0

    @property
    def cells(self) -> int:
        return self.rows * (self.draft_depth + 2 if self.draft_depth else 1)

    @property
    def samples(self) -> int:
        """The most in one step."""
        return max(self.rows, self.cheap_tokens)
