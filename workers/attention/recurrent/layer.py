"""What a recurrent layer declares.

Its input has a causal convolution's channels, which give Q, K and V side by side, then each head's
step, and for the delta rule each head's write strength. For every token, a head's matrix S becomes

    S' = exp(rate * step) S + u k^T,  and the output is  S' q.

In Mamba-2, u = step * v. In the gated delta rule, u = strength * (v - exp(rate * step) S k).
"""

import math
from dataclasses import dataclass

from torch import Tensor

from trunkline.workers.kv_cache.spec import StateSpec

UNIT_EPS = 1e-6  # under the root, where the delta rule scales Q and K to unit length


@dataclass(frozen=True)
class Scan:
    """Tensors are float32 [heads]."""

    delta: bool
    rates: Tensor  # negative
    step_bias: Tensor  # step = softplus(input + step_bias), within `step_limits`
    step_limits: tuple[float, float] = (0.0, math.inf)
    skip: Tensor | None = None  # the output also gets V times this


@dataclass(frozen=True)
class RecurrentLayer:
    index: int  # no other layer of its network has it
    state: StateSpec
    filters: Tensor  # [taps, channels], the newest input last
    bias: Tensor | None = None
    scan: Scan | None = None  # None: the output is the convolution's, and no SiLU follows that
