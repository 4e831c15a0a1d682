"""A KV cache and its attention, for tests that have no engine."""

from dataclasses import replace

from trunkline.workers.attention.interface import NetworkAttention
from trunkline.workers.attention.sparse.plain import plain_backend
from trunkline.workers.device.traits import HOST
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.kv_cache.layout import CachedLayer, StatefulLayer, plan_layout
from trunkline.workers.kv_cache.operators import PlainPageOperators
from trunkline.workers.runner.plain import batch_of


def cache_for(specs, dtype, limits, device=HOST, operators=None, states=(), group=None):
    """The cache, and `limits` with its groups, `limits.pages` for each, and room for states."""
    layers = [CachedLayer(spec, dtype) for spec in specs]
    stateful = [StatefulLayer(spec, dtype) for spec in states]
    layout = plan_layout(layers, limits.context_length, stateful)
    state_pages = -group.minimum(-layout.state_pages) if group else layout.state_pages
    pages = (limits.pages - 1) * len(layout.windows) + 1 + (limits.rows + 1) * state_pages
    limits = replace(limits, windows=layout.windows, pages=pages, state_pages=state_pages)
    return KVCache(layout, limits, device, operators or PlainPageOperators()), limits


class Attention:
    def __init__(self, layers, cache, build=plain_backend, recurrence=None):
        self.cache = cache
        self.network = NetworkAttention(layers, cache.of_network(0), build, recurrence)

    def begin(self, step):
        """The step's `ForwardBatch`."""
        if step.changes:
            self.cache.apply(step.changes)
        self.network.prepare(step.plan)
        return batch_of(step.plan, self.network, self.cache.device)
