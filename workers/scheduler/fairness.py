"""Shares a step's tokens, the rows and the cache between tenants.

The waiting queue is fair about whose turn is next. These rules cover what is already running, and
none of them applies while a worker has one tenant. Batches get only what no other request wants.
"""

from collections import defaultdict

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.page_tables import PageTables
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.rows import Rows

SMALLEST_CHUNK = 1 / 8  # of a step; below this, reading the weights would take most of its time


def chunk_size(budget: int, prompts: int, rival: Request | None) -> int:
    """The most of `budget` for each running prompt, while another tenant's `rival` waits.

    Nothing is gained by filling the step around a short rival, whose first token would come later.
    """
    if rival is None:
        return budget // prompts
    wanted = max(len(rival.tokens), int(budget * SMALLEST_CHUNK))
    return max(min(budget // (prompts + 1), wanted), 1)


class Holdings:
    """The rows that each tenant runs, oldest first, and the tokens in them.

    Of its rows that took the same prefix from running requests, only the oldest counts that.
    """

    def __init__(self, state: Rows, tables: PageTables, rows: Ints) -> None:
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._tokens: dict[str, int] = defaultdict(int)
        self._own: dict[int, int] = {}  # tokens, by row
        self._batches: dict[str, None] = {}  # the tenants that are, in order
        shared, counted = tables.shared[rows], set()
        columns = rows, state.known[rows], shared * PAGE_SIZE, tables.table[0, rows, shared - 1]
        for row, tokens, prefix, last_page in zip(*(c.tolist() for c in columns), strict=True):
            job = state.requests[row].job
            tenant = job.tenant
            if job.batch:
                self._batches[tenant] = None
            if (tenant, prefix, last_page) in counted:
                tokens -= prefix
            counted.add((tenant, prefix, last_page))
            self._rows[tenant].append(row)
            self._tokens[tenant] += tokens
            self._own[row] = tokens

    def of(self, request: Request, *, by_rows: bool) -> int:
        """How much its tenant holds."""
        tenant = request.job.tenant
        return len(self._rows[tenant]) if by_rows else self._tokens[tenant]

    @property
    def only_batches(self) -> bool:
        return len(self._batches) == len(self._rows)

    def take(self, *, by_rows: bool, leaving: int = 1, for_batch: bool = False) -> int | None:
        """The newest row of the tenant that holds most, if it then still holds `leaving`.

        So a tenant's oldest request always goes on, and two tenants never preempt each other.
        But a batch's rows go first, down to the last, and only they go for another batch.
        """
        amounts = {t: len(rows) for t, rows in self._rows.items()} if by_rows else self._tokens
        batches = [tenant for tenant in self._batches if self._rows[tenant]]
        yielding = [] if for_batch else batches
        several = (t for t in (batches if for_batch else self._rows) if len(self._rows[t]) > 1)
        if (tenant := max(yielding or several, key=amounts.__getitem__, default=None)) is None:
            return None
        tokens = self._own[self._rows[tenant][-1]]
        if not yielding and amounts[tenant] - (1 if by_rows else tokens) < leaving:
            return None
        self._tokens[tenant] -= tokens
        return self._rows[tenant].pop()
