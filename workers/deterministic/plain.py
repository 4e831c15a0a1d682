"""The CPU's back end. A library sees only calls of one shape, in which a token has one place.

FBGEMM's packed products need no such care: they run through the inputs in order for each value.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.interface import AttentionBackend, Caches
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.plain import Batch, Layout, PlainAttention, Slots
from trunkline.workers.attention.recurrent.layer import Scan
from trunkline.workers.attention.recurrent.plain import PlainRecurrence, Stored, Tokens, fold
from trunkline.workers.backend import PlainBackend
from trunkline.workers.deterministic.operators import InvariantOperators, InvariantRunner
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kv_cache.cache import LayerCache, StateCache
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Network, Runner, Switch
from trunkline.workers.scheduler.limits import Limits

PRODUCT_TOKENS = 16


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    tokens = x.shape[-2]
    blocks = functional.pad(x, (0, 0, 0, -tokens % PRODUCT_TOKENS)).split(PRODUCT_TOKENS, -2)
    out = torch.cat([block.contiguous() @ weight for block in blocks], -2)
    return out[..., :tokens, :].contiguous()


class PageAttention(PlainAttention):
    """A call has a whole page's queries and all that any of them may see, whichever are real."""

    def lay_out(
        self, cache: LayerCache, slots: Slots, dtype: torch.dtype, last_seen: Tensor | None
    ) -> Layout:
        plan, positions = self._plan, self._plan.positions
        rows = plan.rows.repeat(plan.counts)
        last = positions if last_seen is None else last_seen.cpu().numpy()
        kinds = np.array((rows, positions // PAGE_SIZE, last // PAGE_SIZE))
        firsts = np.flatnonzero(np.diff(kinds, prepend=-1).any(0)).tolist()
        reach = self._window - 1 if self._window else positions.max()

        batches, order = list[Batch](), positions % PAGE_SIZE
        for first, end in pairwise([*firsts, len(positions)]):
            place, newest = order[first], last[first:end].max()
            queries = (first - place + np.arange(PAGE_SIZE)).clip(first, end - 1)[None]
            keys = np.arange(max(positions[first] - place - reach, 0), (newest | PAGE_SIZE - 1) + 1)
            stored = keys.clip(max(positions[first] - reach, 0), newest)  # the others are masked
            mask = self._mask(positions[queries], last[queries], self._indices(keys[None]), dtype)
            found = self._find(cache, slots, rows[first : first + 1], stored)
            order[first:end] += len(batches) * PAGE_SIZE
            batches.append(Batch(self._indices(queries[0]), found, mask))
        return Layout(batches, self._indices(order), self._find(cache, slots, rows, positions))


class PageRecurrence(PlainRecurrence):
    """A token reads the matrix as its page began, and the updates since as the log rounds them."""

    def scan(self, scan: Scan, tokens: Tokens, stored: Stored, start: int) -> Tensor:
        (heads, count, _), outputs = tokens.q.shape, []
        state = stored.matrix.clone() if start else torch.zeros_like(stored.matrix)
        sharers = heads // stored.keys.shape[1]
        page, place = divmod(start, PAGE_SIZE)

        def logged(page: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
            keys = stored.keys[page % 2].repeat_interleave(sharers, dim=0)
            parts = keys, stored.updates, stored.decays[page % 2, ..., None]
            k, u, sums = (_as_page(each[:, :count].float(), 0) for each in parts)
            return k, u, sums

        for first in range(-place, count, PAGE_SIZE):
            if page and first >= 0:
                state = fold(state, *logged(page - 1, PAGE_SIZE))
            own = tokens.cut(max(first, 0), first + PAGE_SIZE)
            new = slice(place := max(-first, 0), place + own.q.shape[1])
            stored.keys[page % 2, :, new] = own.k[::sharers]
            sums = stored.decays[page % 2].numpy()
            sums[:, new] = own.decays[..., 0].numpy()
            running = sums[:, max(place - 1, 0) : new.stop]
            running.cumsum(1, out=running)  # torch would carry more bits than the log keeps

            k, u, summed = logged(page, new.stop)
            q, v, strengths = (_as_page(each, place) for each in (own.q, own.v, own.strengths))
            later = torch.ones(PAGE_SIZE, PAGE_SIZE, dtype=torch.bool).triu(1)
            between = (summed - summed.mT).masked_fill(later, -math.inf).exp()  # [heads, to, from]
            u[:, place:] = 0
            if scan.delta:
                errors = strengths * (v - summed.exp() * (k @ state.mT))
                overlaps = strengths * (k @ k.mT) * between
                for at in range(new.start, new.stop):
                    u[:, at] = (errors - overlaps @ u)[:, at].to(stored.updates.dtype)
            else:
                u[:, new] = (own.strengths * own.v).to(stored.updates.dtype)
            stored.updates[:, new] = u[:, new]
            outputs.append((summed.exp() * (q @ state.mT) + (q @ k.mT * between) @ u)[:, new])
            page += 1
        if start % PAGE_SIZE == 0 or len(outputs) > 1:
            stored.write(state)
        return torch.cat(outputs, dim=1)


class InvariantPlainBackend(PlainBackend):
    recurrence = PageRecurrence

    def __init__(self, launch: WorkerLaunch) -> None:
        super().__init__(launch)
        self.kernels = PlainKernels(onednn=False)  # whose sums depend on the number of tokens

    def runner(
        self,
        model: Network,
        caches: list[LayerCache],
        states: list[StateCache],
        limits: Limits,
        last_tokens: Tensor,
        switch: Switch,
        feed: ImageFeed,
    ) -> Runner:
        runner = super().runner(model, caches, states, limits, last_tokens, switch, feed)
        return InvariantRunner(runner, InvariantOperators(matmul))

    def _attention(self, layers: Sequence[AttentionLayer], caches: Caches) -> AttentionBackend:
        return PageAttention(layers, caches)


def _as_page(x: Tensor, place: int) -> Tensor:
    """[heads, tokens, any] -> [heads, PAGE_SIZE, any], with zeros around."""
    return functional.pad(x, (0, 0, place, PAGE_SIZE - place - x.shape[1])).contiguous()
