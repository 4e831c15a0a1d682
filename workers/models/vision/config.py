"""What a family of towers is: the fields of its config.json, and how they make a tower."""

from typing import ClassVar, Literal

from msgspec import Struct

from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.family import Family
from trunkline.workers.models.vision.factory import Normalization, TowerFactory
from trunkline.workers.models.vision.interface import Tower


class RopeParameters(Struct):
    """Of a `vision_config`. Its two types mean the same."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


class Rotary(Struct, kw_only=True):
    """A `vision_config` with RoPE."""

    rope_theta: Positive = 10_000.0
    rope_parameters: RopeParameters | None = None

    @property
    def theta(self) -> float:
        return (self.rope_parameters or RopeParameters()).rope_theta or self.rope_theta


class Vision(Struct, kw_only=True):
    """A subclass gives its own fields, with transformers' defaults."""

    normalization: ClassVar[type[Normalization]] = Normalization
    needs_processor_config: ClassVar[bool] = True

    def build(self, make: TowerFactory, text: Family) -> Tower:
        """Raises ValueError, or StartupError for a tensor that is not as the config says."""
        raise NotImplementedError
