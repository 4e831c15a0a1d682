"""What a layer declares that it keeps of the tokens before a step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    """Head counts are this rank's."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many tokens, itself included. None: all
    # Latent attention (MLA) has one K head and no V: K's first `latent` values serve as V.
    latent: int = 0
    chunked: bool = False  # a token sees no further back than the last multiple of `window`

    @property
    def values(self) -> int:
        """For each token."""
        return self.head_dim if self.latent else 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class StateSpec:
    """A convolution's last inputs and, if it has `heads`, a matrix for each. Of this rank."""

    channels: int
    taps: int
    heads: int = 0
    key_heads: int = 0  # each serves as many neighbouring heads
    key_dim: int = 0
    value_dim: int = 0
