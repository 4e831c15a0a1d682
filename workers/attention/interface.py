"""A network's attention: a back end for each shape of layer, and one for its recurrent layers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.recurrent.layer import RecurrentLayer
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.scheduler.plan import Plan

Caches: TypeAlias = Mapping[int, LayerCache]  # by layer index


class AttentionBackend(Protocol):
    """For layers with the same heads and `CacheSpec`."""

    @property
    def graphable(self) -> bool:
        """Whether a graph of any step of this size can run the step just prepared."""

    def prepare(self, plan: Plan) -> None:
        """Begin a step, whose changes the cache has applied."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor: ...


@runtime_checkable
class SparseBackend(AttentionBackend, Protocol):
    """For all of a network's layers that have a `top`, its indexers among them."""

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: ForwardBatch
    ) -> None: ...


class Recurrence(Protocol):
    """For all of a network's recurrent layers. It never keeps a step out of a graph."""

    def prepare(self, plan: Plan) -> None: ...

    def __call__(self, layer: RecurrentLayer, x: Tensor) -> Tensor: ...


class NetworkAttention:
    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        caches: Sequence[LayerCache],
        build: Callable[[Sequence[AttentionLayer], Caches], AttentionBackend],
        recurrence: Recurrence | None = None,
    ) -> None:
        alike, by_index = defaultdict(list), {}
        for layer, cache in zip(layers, caches, strict=True):
            layer.check_scales(cache.pages.dtype)
            alike[layer.top or (layer.heads, layer.cache)].append(layer)
            by_index[layer.index] = cache
        self._recurrence = recurrence
        self._backends: list[AttentionBackend] = []
        self._by_layer: dict[int, AttentionBackend] = {}
        for own in alike.values():
            self._backends.append(build(own, {layer.index: by_index[layer.index] for layer in own}))
            self._by_layer |= {layer.index: self._backends[-1] for layer in own}
        self._sparse = [each for each in self._backends if isinstance(each, SparseBackend)]

    @property
    def graphable(self) -> bool:
        return all(backend.graphable for backend in self._backends)

    def prepare(self, plan: Plan) -> None:
        for backend in self._backends:
            backend.prepare(plan)
        if self._recurrence:
            self._recurrence.prepare(plan)

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        return self._by_layer[layer.index](layer, qkv, batch)

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: ForwardBatch
    ) -> None:
        (backend,) = self._sparse
        backend.choose(indexer, qk, weights, batch)

    def recur(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        assert self._recurrence is not None
        return self._recurrence(layer, x)


def sole_table(caches: Caches) -> LayerCache | None:
    """Any of them, if all have the same page table, as a library that plans for one needs."""
    first, *others = caches.values()
    return None if any(other.group != first.group for other in others) else first
