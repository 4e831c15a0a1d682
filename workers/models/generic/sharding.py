"""Divides linear layers among ranks as the config's plan says, and checks that on a twin."""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.attention import Shape
from trunkline.workers.models.generic.checks import random_step, run_locally
from trunkline.workers.models.generic.outline import attend_locally
from trunkline.workers.models.generic.patterns import Patterns
from trunkline.workers.models.generic.skeleton import Asked, Unsupported
from trunkline.workers.models.generic.twin import Twin, close, mostly_close

# Whether each style divides the outputs, and whether the code around it sees whole tensors.
# Every rank holds all of a layer of any other style.
_STYLES = {
    "colwise": (True, False),
    "colwise_gather_output": (True, True),
    "rowwise": (False, False),
    "rowwise_split_input": (False, True),
}


class Share(NamedTuple):
    """A rank's part of a linear layer."""

    features: range
    of_outputs: bool  # else of its inputs, and the ranks' results are summed
    hidden_from_model: bool  # the input is cut or the output gathered for it

    def cut(self, x: Tensor) -> Tensor:
        return x[..., self.features.start : self.features.stop]


def plan_shares(twin: Twin, patterns: Patterns, rank: int, ranks: int) -> dict[str, Share]:
    """Of the products that are not fused. Our fused layers divide themselves."""
    plan, prefix = twin.model.config.base_model_tp_plan or {}, f"{twin.model.base_model_prefix}."
    styles = {
        name: _STYLES[style]
        for name in twin.outline.products
        if (style := plan.get(re.sub(r"\.\d+\.", ".*.", name.removeprefix(prefix)))) in _STYLES
    }
    if not styles:
        raise Unsupported("its config has no plan for tensor parallelism; leave out --tp-size")
    shares = {}
    for name, (of_outputs, hidden) in styles.items():
        product = twin.outline.products[name]
        width, rest = divmod(product.outputs if of_outputs else product.inputs, ranks)
        if patterns.fuses(name) or (rest and hidden):
            continue
        if rest:
            raise Unsupported(f"{name} does not divide into {ranks} equal parts; change --tp-size")
        shares[name] = Share(range(rank * width, (rank + 1) * width), of_outputs, hidden)
    return shares


def check_shares(
    twin: Twin, shares: Mapping[str, Share], shapes: Sequence[Shape], context: int
) -> list[Shape]:
    """Each summed layer must get just its part of what the whole one got. Returns own shapes."""
    step, whole, own = random_step(twin, context), deque[tuple[Tensor, Tensor]](), list[Shape]()
    seen = {name: share for name, share in shares.items() if not share.hidden_from_model}

    def keep(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        whole.append((x.clone(), forward(x)))
        return whole[-1][1].clone()

    def divided(name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if seen[name].of_outputs:
            return seen[name].cut(forward(x)).contiguous()
        given, result = whole.popleft()
        if not close(x, seen[name].cut(given)):
            raise ValueError(f"{name} gets another input")
        return result

    def attend(asked: Asked) -> Tensor:
        own.append(replace(shapes[len(own)], heads=asked.q.shape[1], kv_heads=asked.k.shape[1]))
        if (asked.q.shape[3], asked.v.shape[3]) != (own[-1].key_size, own[-1].value_size):
            raise ValueError("a head is cut")
        return attend_locally(asked)

    summed = [name for name, share in seen.items() if not share.of_outputs]
    with twin.forwards({name: partial(keep, twin.modules[name].forward) for name in summed}):
        expected = run_locally(twin, step)
    forwards = {name: partial(divided, name, twin.modules[name].forward) for name in seen}
    try:
        with twin.forwards(dict(forwards)), skeleton.attending(attend):
            if not mostly_close(twin.halves.hidden(*step), expected):
                raise ValueError("the result differs")
    except (RuntimeError, ValueError) as error:
        raise Unsupported(
            f"its plan for tensor parallelism fails with this many ranks ({error}); lower "
            "--tp-size, which must at least divide its KV heads"
        ) from error
    return own
