"""How workers tell requests apart. A rid is a gateway id and the number of an attempt."""

import secrets


def new_gateway_id(index: int) -> str:
    """New for each connection, so that none gets tokens that were meant for an earlier one."""
    return f"g{index}-{secrets.token_hex(6)}"
