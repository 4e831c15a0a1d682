"""The state that gateways share, in SQLite or in Redis."""
