"""The ZMQ mesh between gateways and workers: addresses, keys and framing."""
