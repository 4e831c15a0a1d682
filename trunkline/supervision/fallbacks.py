"""What a start that fails tries next. None changes an answer, and the doctor tries the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from trunkline.shared.settings import Settings
from trunkline.shared.settings.speculation import SpeculationSettings


class Fallback(NamedTuple):
    settings: Settings
    topic: str
    change: str  # follows "it serves"


Fallbacks: TypeAlias = Sequence[Callable[[Settings], Fallback | None]]


def _with_one_attention_group(settings: Settings) -> Fallback | None:
    """Each of several holds all weights but the experts, which may not fit."""
    if settings.model.dp_attention_size == 1:
        return None
    model = replace(settings.model, dp_attention_size=1)
    return Fallback(replace(settings, model=model), "layout", "with one attention group")


def _without_drafts(settings: Settings) -> Fallback | None:
    """Other servers' lines name heads and layers that cannot work here.

    Whatever the cause, since a head can also take the memory that the context needs.
    """
    asked = settings.speculation
    if not (asked.has_head or asked.speculative_algorithm == "NEXTN"):
        return None
    change = f"without --speculative-algorithm {asked.speculative_algorithm}"
    return Fallback(replace(settings, speculation=SpeculationSettings()), "drafts", change)


# Each is taken only once those after it have failed, and they then get another try.
FALLBACKS: Fallbacks = _with_one_attention_group, _without_drafts
