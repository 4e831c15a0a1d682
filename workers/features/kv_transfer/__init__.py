"""A decode worker leases pages from a prefill worker, and copies them."""
