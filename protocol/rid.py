"""Names of gateways and of their requests, as workers know them."""

import secrets


def new_gateway_id(index: int) -> str:
    """New for each connection, so that none gets tokens that were meant for an earlier one."""
    return f"g{index}-{secrets.token_hex(6)}"


def rid(gateway_id: str, number: int) -> str:
    return f"{gateway_id}_{number}"
