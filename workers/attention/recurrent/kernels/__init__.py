"""Triton kernels over the state of `workers.kv_cache.state`."""
