"""Rotary position embeddings, and the scalings that stretch them over longer contexts."""

import math
from typing import Annotated, NamedTuple, TypeAlias

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type", tag="default"):
    """Fields are named as in config.json."""

    head_dim: int
    rope_theta: Positive
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, Meta(gt=1)]

    def max_length(self) -> int:
        return self.max_position_embeddings

    def default_length(self) -> int:
        return self.max_length()

    def table(self, positions: int, device: torch.device) -> Tensor:
        """float32 [positions, head_dim]: cosines, then sines."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = torch.outer(steps, self._frequencies(positions).to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude())

    def latent_score_scale(self) -> float:
        """What latent attention multiplies its scores by, as RoPE turns so little of a key."""
        return 1.0

    def _frequencies(self, positions: int) -> Tensor:
        return self._spectrum(self.rope_theta)

    def amplitude(self) -> float:
        return 1.0

    def _stretch(self, factor: float | None) -> float:
        return factor or self.max_position_embeddings / self.original_max_position_embeddings

    def _spectrum(self, theta: float) -> Tensor:
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return torch.pow(theta, exponents).reciprocal()


class LinearRope(Rope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive

    def max_length(self) -> int:
        stretched = int(self.original_max_position_embeddings * self.factor)
        return max(stretched, self.max_position_embeddings)

    def _frequencies(self, positions: int) -> Tensor:
        return self._spectrum(self.rope_theta) / self.factor


class Llama3Rope(Rope, frozen=True, kw_only=True, tag="llama3"):
    """Slows the waves that are long against the original context, and keeps the short ones."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def _frequencies(self, positions: int) -> Tensor:
        plain = self._spectrum(self.rope_theta)
        turns = plain * self.original_max_position_embeddings / (2 * math.pi)
        kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept)


class ProportionalRope(Rope, frozen=True, kw_only=True, tag="proportional"):
    """The whole head's pairs and frequencies, of which only the fastest turn."""

    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1
    factor: Positive = 1

    def _frequencies(self, positions: int) -> Tensor:
        frequencies = self._spectrum(self.rope_theta) / self.factor
        frequencies[int(self.partial_rotary_factor * self.head_dim) // 2 :] = 0
        return frequencies


class YarnRope(Rope, frozen=True, kw_only=True, tag="yarn"):
    factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def max_length(self) -> int:
        stretched = int(self.original_max_position_embeddings * (self.factor or 1))
        return max(stretched, self.max_position_embeddings)

    def latent_score_scale(self) -> float:
        return self._sharpening(self.mscale_all_dim) ** 2

    def _frequencies(self, positions: int) -> Tensor:
        first, last = self._pair_with(self.beta_fast), self._pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        plain = self._spectrum(self.rope_theta)
        slowed = _ramp(torch.arange(len(plain)), max(first, 0), min(last, self.head_dim - 1))
        return torch.lerp(plain, plain / self._stretch(self.factor), slowed)

    def _pair_with(self, turns: float) -> float:
        """The pair of features that turns so often over the original context."""
        period = self.original_max_position_embeddings / (2 * math.pi * turns)
        return self.head_dim / 2 * math.log(period, self.rope_theta)

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return self._sharpening(1)

    def _sharpening(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self._stretch(self.factor), 1))


# The next two change their frequencies as a sequence grows, which cached keys cannot follow. They
# use the frequencies of the whole context length, which by default ends before the first change.


class DynamicRope(Rope, frozen=True, kw_only=True, tag="dynamic"):
    factor: Positive

    def max_length(self) -> int:
        return int(self.max_position_embeddings * max(self.factor, 1))

    def default_length(self) -> int:
        return self.max_position_embeddings

    def _frequencies(self, positions: int) -> Tensor:
        stretch = 1 + self.factor * max(positions / self.max_position_embeddings - 1, 0)
        return self._spectrum(self.rope_theta * stretch ** (self.head_dim / (self.head_dim - 2)))


class LongRope(Rope, frozen=True, kw_only=True, tag="longrope"):
    factor: Positive | None = None
    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: Positive | None = None

    def __post_init__(self) -> None:
        if {len(self.short_factor), len(self.long_factor)} != {self.head_dim // 2}:
            raise ValueError(f"short_factor and long_factor need {self.head_dim // 2} values each")

    def default_length(self) -> int:
        return self.original_max_position_embeddings

    def _frequencies(self, positions: int) -> Tensor:
        long = positions > self.original_max_position_embeddings
        factors = torch.tensor(self.long_factor if long else self.short_factor)
        return self._spectrum(self.rope_theta) / factors

    def amplitude(self) -> float:
        stretch = max(self._stretch(self.factor), 1)
        growth = math.log(stretch, self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)


AnyRope: TypeAlias = (
    Rope | LinearRope | Llama3Rope | ProportionalRope | YarnRope | DynamicRope | LongRope
)


class Temperature(NamedTuple):
    """Queries grow with the logarithm of their position, to keep long contexts' attention sharp."""

    growth: float
    period: int  # positions of one step
    first: int = 0  # what the first position counts as

    def table(self, positions: int, device: torch.device) -> Tensor:
        """float32 [positions]"""
        steps = torch.arange(self.first, self.first + positions, device=device) // self.period
        return steps.float().log1p_().mul_(self.growth).add_(1)


def neighbours_to_halves(rotated: Tensor) -> None:
    """Reorder [heads, features, ...] of a model whose RoPE pairs neighbours, as ours pairs halves.

    Queries and keys are reordered alike, so their products do not change.
    """
    rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, rising to 1 at `end`."""
    return ((values - start) / (end - start or 1e-3)).clamp(0, 1)
