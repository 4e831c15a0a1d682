"""Divides layers into cache groups whose pages are of one size, so that they share one pool.

Memory is a set of planes, each with a slot for every page. A page is its slot in all planes, and
each layer of the page's group has a place in one of them. A layer's pages thus stay together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.kv_cache.spec import CacheSpec, StateSpec
from trunkline.workers.kv_cache.state import StateLayout

MOST_GROUPS = 16
GROUP_COST = 0.01  # the share of memory that is worth the host's work for one more group


class CachedLayer(NamedTuple):
    spec: CacheSpec
    dtype: torch.dtype
    network: int = 0  # the served model, or 1 for the one that drafts

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self.spec.values * self.dtype.itemsize


class StatefulLayer(NamedTuple):
    spec: StateSpec
    dtype: torch.dtype
    network: int = 0


class Place(NamedTuple):
    group: int
    plane: int
    offset: int  # bytes into a page's slot


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[CachedLayer, ...]
    places: tuple[Place, ...]  # by layer
    widths: tuple[int, ...]  # by plane: the bytes of a slot
    windows: tuple[int | None, ...]  # by group
    states: tuple[tuple[StatefulLayer, StateLayout], ...] = ()  # they use only the first run

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Neighbouring planes of one width: how many, and that width."""
        return [(len([*planes]), width) for width, planes in groupby(self.widths)]

    @property
    def state_pages(self) -> int:
        planes, width = self.runs[0]
        return -(-self.states[-1][1].end // (planes * width)) if self.states else 0

    @property
    def page_bytes(self) -> int:
        return sum(self.widths)

    def page_offset(self, place: Place) -> int:
        """Where a layer lies in a page that has been gathered from all planes."""
        return sum(self.widths[: place.plane]) + place.offset


def plan_layout(
    layers: Sequence[CachedLayer], context_length: int, stateful: Sequence[StatefulLayer] = ()
) -> CacheLayout:
    """The division that wastes least, on short requests and on those of `context_length`."""
    if stateful:
        return _with_states(_pack(layers, [(None, range(len(layers)))]), stateful)
    by_window: dict[int | None, list[int]] = defaultdict(list)
    for index in sorted(range(len(layers)), key=lambda index: -layers[index].page_bytes):
        by_window[layers[index].spec.window].append(index)
    windows = sorted(by_window, key=lambda window: (window is not None, -(window or 0)))
    sizes = {each: sum(layers[index].page_bytes for index in by_window[each]) for each in windows}

    choices = [_pack(layers, [(windows[0], range(len(layers)))])]
    for size in sorted({-(-size // parts) for size in sizes.values() for parts in range(1, 9)}):
        counts = {each: min(-(-sizes[each] // size), len(by_window[each])) for each in windows}
        if len(windows) > 1 and sum(counts.values()) <= MOST_GROUPS:
            groups = [(w, by_window[w][k :: counts[w]]) for w in windows for k in range(counts[w])]
            choices.append(_pack(layers, groups))

    def cost(layout: CacheLayout) -> float:
        short = layout.page_bytes * len(layout.windows)
        long = layout.page_bytes * sum(window or context_length for window in layout.windows)
        return short * long * (1 + GROUP_COST * len(layout.windows))

    return min(choices, key=cost)


def stage_layout(
    whole: CacheLayout, layers: Sequence[CachedLayer], stateful: Sequence[StatefulLayer]
) -> CacheLayout:
    """For a stage that has only some of the layers. It keeps the groups, which all stages share."""
    windows, groups = whole.windows, []
    by_size = sorted(range(len(layers)), key=lambda index: -layers[index].page_bytes)
    for group, window in enumerate(windows):
        alike = [at for at in by_size if len(windows) == 1 or layers[at].spec.window == window]
        groups.append((window, alike[windows[:group].count(window) :: windows.count(window)]))
    layout = _pack(layers, groups)
    # States lie in pages, so even a stage without attention needs a plane.
    return _with_states(replace(layout, widths=layout.widths or whole.widths[:1]), stateful)


def _with_states(layout: CacheLayout, layers: Sequence[StatefulLayer]) -> CacheLayout:
    states, end = [], 0
    for layer in layers:
        states.append(
            (layer, own := StateLayout.of(layer.spec, layer.dtype, end, layout.widths[0]))
        )
        end = own.end
    return replace(layout, states=tuple(states))


def _pack(
    layers: Sequence[CachedLayer], groups: Sequence[tuple[int | None, Sequence[int]]]
) -> CacheLayout:
    """First fit, the largest first. Planes are then numbered in the order of the layers."""
    group_of = {index: group for group, (_, members) in enumerate(groups) for index in members}
    openers: list[int] = []  # the layer that gave each plane its width and type
    used: dict[tuple[int, int], int] = defaultdict(int)  # bytes, by group and plane
    places = {}
    for index in sorted(group_of, key=lambda index: (-layers[index].page_bytes, index)):
        layer, group = layers[index], group_of[index]
        fitting = (
            plane
            for plane in openers
            if layers[plane].dtype == layer.dtype
            and used[group, plane] + layer.page_bytes <= layers[plane].page_bytes
        )
        if (plane := next(fitting, index)) == index:
            openers.append(index)
        places[index] = group, plane, used[group, plane]
        used[group, plane] += layer.page_bytes
    openers.sort()
    in_order = (places[index] for index in range(len(layers)))
    return CacheLayout(
        tuple(layers),
        tuple(Place(group, openers.index(plane), offset) for group, plane, offset in in_order),
        tuple(layers[plane].page_bytes for plane in openers),
        tuple(window for window, _ in groups),
    )
