"""How a setting is declared. Flags, environment variables, help and the reference come from it."""

from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Declaration:
    help: str
    aliases: tuple[str, ...] = ()  # other servers' names for the flag
    minimum: float | None = None
    maximum: float | None = None
    secret: bool = False  # never logged, reported or put on a command line


def setting(
    default: T,
    text: str,
    *,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    secret: bool = False,
) -> T:
    """Declare a dataclass field. `max_total_tokens` becomes `--max-total-tokens`."""
    declaration = Declaration(text, aliases, minimum, maximum, secret)
    return field(default=default, metadata={"declaration": declaration})
