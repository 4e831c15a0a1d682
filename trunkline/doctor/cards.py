"""GPUs by name, for a doctor that is not on their machine."""

import re
from typing import NamedTuple

from trunkline.flags.given import UsageError

MOST_GPUS = 1024


class Card(NamedTuple):
    name: str
    gib: float  # that torch reports, which is a little under `nvidia-smi`'s
    capability: tuple[int, int]  # as in `Traits`


CARDS = (
    Card("A10", 22.0, (8, 6)),
    Card("A100", 79.1, (8, 0)),
    Card("A100-40GB", 39.3, (8, 0)),
    Card("A6000", 47.4, (8, 6)),
    Card("B200", 178.3, (10, 0)),
    Card("B300", 267.6, (10, 3)),
    Card("H20", 95.0, (9, 0)),
    Card("H100", 79.1, (9, 0)),
    Card("H200", 139.7, (9, 0)),
    Card("L4", 22.0, (8, 9)),
    Card("L40S", 44.3, (8, 9)),
    Card("MI300X", 191.9, (8, 9)),
    Card("RTX-4090", 23.5, (8, 9)),
    Card("RTX-5090", 31.3, (12, 0)),
    Card("RTX-PRO-6000", 94.9, (12, 0)),
)


class Gpus(NamedTuple):
    number: int
    card: Card

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        """As in `8xH100`, or `rtx 4090` for one."""
        found = re.fullmatch(r"(?:([0-9]{1,9})[x*])?(.*)", _bare(text))
        assert found is not None
        number = int(found[1] or 1)
        card = next((card for card in CARDS if _bare(card.name) == found[2]), None)
        if card is None or not 0 < number <= MOST_GPUS:
            raise UsageError(
                f"--gpus must be a number up to {MOST_GPUS} and a card, such as 8xH100, not "
                f"{text[:200]!r}; the cards are {', '.join(card.name for card in CARDS)}"
            )
        return cls(number, card)


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
