"""One attention interface and its back ends."""
