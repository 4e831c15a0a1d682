"""Types only: the public API's shapes and the messages between gateways and workers."""
