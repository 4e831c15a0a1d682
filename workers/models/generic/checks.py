"""Shows on a twin that a model's answers stay its own when our engine runs it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache

from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.attention import Reader, Shape, attend_in_order
from trunkline.workers.models.generic.outline import TOKENS, attend_locally
from trunkline.workers.models.generic.skeleton import Asked, Unsupported
from trunkline.workers.models.generic.twin import Twin, close, mostly_close


class Step(NamedTuple):
    tokens: Tensor
    positions: Tensor


def random_step(twin: Twin, context: int) -> Step:
    """Its positions are in no order, and reach from the first to the last."""
    tokens = torch.randint(twin.outline.vocab_size, (TOKENS,), generator=twin.noise)
    positions = torch.randint(context, (TOKENS,), generator=twin.noise)
    positions[3:5] = torch.tensor([context - 1, 0])
    return Step(tokens, positions)


def run_locally(twin: Twin, step: Step) -> Tensor:
    """With nothing in the attention's place that would let tokens meet."""
    with skeleton.attending(attend_locally):
        return twin.halves.hidden(*step)


def check_attention(twin: Twin, context: int) -> list[Shape]:
    """Compares a sequence under transformers' own attention, masks and positions with ours."""
    tokens, names = random_step(twin, context).tokens[:context], twin.outline.attentions
    expected, shapes, reader = list[Tensor](), list[Shape](), Reader(twin.model, context)

    def keep(_: str, output: Any) -> None:
        expected.append(_result(output).clone())

    def compared(span: slice, trouble: str) -> AbstractContextManager[None]:
        remaining = iter(expected)

        def compare(name: str, output: Any) -> None:
            ours, theirs = _result(output), next(remaining)[:, span]
            if not close(ours, theirs):
                raise Unsupported(f"{name} {trouble}")
            ours.copy_(theirs)  # so that rounding does not grow from layer to layer

        return twin.outputs(names, compare)

    def attend(asked: Asked) -> Tensor:
        shapes.append(reader.read(names[len(shapes)], asked))
        return attend_in_order(shapes[-1], asked)

    skeleton.use_attention(twin.model, "eager")
    with twin.outputs(names, keep):
        logits = twin.model(input_ids=tokens[None], use_cache=False).logits[0]
    skeleton.use_attention(twin.model, skeleton.DESCRIBED)
    trouble = "gives another result on our attention and positions than on transformers'"
    with compared(slice(None), trouble), skeleton.attending(attend):
        hidden = twin.halves.hidden(tokens, torch.arange(len(tokens)))
    skeleton.use_attention(twin.model, "eager")
    cache: dict[str, Cache] = {}
    for span in (slice(-1), slice(-1, None)):
        with compared(span, "gives another result when transformers caches its K and V"):
            output = twin.model(input_ids=tokens[None, span], use_cache=True, **cache)
        cache = {key: value for key, value in output.items() if isinstance(value, Cache)}
    skeleton.use_attention(twin.model, skeleton.UNMASKED)
    if not close(twin.halves.logits(hidden.flip(0)[::2]), logits.flip(0)[::2]):
        raise Unsupported("a token's logits do not follow from its last hidden state alone")
    return shapes


def _result(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class _LaterPlaces(TorchFunctionMode):
    """Code that counts a step's tokens finds them at the end of a far longer step."""

    def __init__(self, shift: int) -> None:
        super().__init__()
        self._shift = shift

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result + self._shift if func is torch.arange and len(result) == TOKENS else result


def check_independence(twin: Twin, context: int) -> None:
    """Outside the attention, a token's result must depend on its id and its position alone."""
    step, others = random_step(twin, min(context, 64)), random_step(twin, context)
    alone = run_locally(twin, step)
    if not alone.isfinite().all():
        raise Unsupported("its code gives values that are not finite")
    with _LaterPlaces(max(context - TOKENS, 0)):
        if not mostly_close(run_locally(twin, step), alone):
            raise Unsupported("it takes positions from a token's place in the step")
    pairs = zip(others, step, strict=True)
    mixed = Step(*(torch.stack([theirs, ours.flip(0)], 1).flatten() for theirs, ours in pairs))
    if not mostly_close(run_locally(twin, mixed)[1::2].flip(0), alone):
        raise Unsupported(
            "tokens affect each other outside its attention, as through a convolution, a "
            "recurrence or a RoPE that changes with length"
        )
