"""What a pass on the meta device shows of a model: its parts, and whether a graph can hold it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.attention import check_options
from trunkline.workers.models.generic.skeleton import META, Asked, Unsupported

TOKENS = 23  # a size that nothing else in a model is likely to have

# These read a tensor's values on the host, or return a tensor whose size depends on them.
_WAITS = frozenset(
    """__bool__ __contains__ __float__ __index__ __int__ argwhere bincount cpu equal histc item
    masked_select nonzero numpy tolist unique unique_consecutive""".split()  # noqa: SIM905
)
_UPLOADS = frozenset(("as_tensor", "new_tensor", "tensor", "to"))


class Call(NamedTuple):
    args: tuple[Any, ...]
    options: dict[str, Any]
    output: Any

    @property
    def sole_input(self) -> Tensor | None:
        given = [*self.args, *self.options.values()]
        return given[0] if len(given) == 1 and isinstance(given[0], Tensor) else None


@contextmanager
def recording(model: nn.Module) -> Iterator[dict[str, list[Call]]]:
    """The calls of each module that is called, by its name."""
    calls: dict[str, list[Call]] = defaultdict(list)

    def record(name: str, _: nn.Module, args: Any, options: Any, output: Any) -> None:
        calls[name].append(Call(args, options, output))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_hook(partial(record, name), with_kwargs=True)
            hooks.enter_context(hook)
        yield calls


def attend_locally(asked: Asked) -> Tensor:
    """In place of attention: something of each token's own Q, K and V, head by head."""
    heads, size = asked.q.shape[1], asked.v.shape[3]
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (asked.k, asked.v))
    both = asked.q + k.roll(1, 3)
    both = functional.pad(both, (0, -both.shape[3] % size))
    both = both.view(*v.shape[:3], -1, size).sum(3)
    return (v + 0.3 * both.to(v.dtype)).transpose(1, 2).contiguous()


class Product(NamedTuple):
    """A module that computes a linear layer and nothing else."""

    outputs: int
    inputs: int
    bias: bool
    transposed: bool  # its weight is [inputs, outputs]
    by_token: bool  # it is in the body, and its input has one row for each token


@dataclass(frozen=True)
class Outline:
    """Modules go by their names."""

    body: str
    output: Callable[..., object]  # the class of what that returns
    hidden: Tensor  # on the meta device: [1, TOKENS, hidden]
    vocab_size: int
    attentions: Sequence[str]  # that call the interface, in the order and as often as they do
    products: Mapping[str, Product]
    experts: Sequence[str]
    unary: frozenset[str]  # that turn one tensor of the model's own type into another
    operations: Sequence[str]  # the names of torch's functions, as they are called


class _Operations(TorchFunctionMode):
    """Lists them by name, and refuses those that a CUDA graph cannot hold."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        on_device = isinstance(first, Tensor) and first.is_meta
        masks = name in ("__getitem__", "__setitem__") and _is_mask(args[1])
        picks = masks and (name == "__getitem__" or isinstance(args[2], Tensor))
        if on_device and (name in _WAITS or picks or (name == "where" and len(args) == 1)):
            raise Unsupported(f"its code waits for the device ({name}), as no CUDA graph can")
        result = func(*args, **kwargs or {})
        uploads = name in _UPLOADS and (name == "new_tensor" or not on_device)
        if uploads and isinstance(result, Tensor) and result.is_meta:
            raise Unsupported("its code uploads a tensor in each step, as no CUDA graph can")
        self.names.append(name)
        return result


def _is_mask(index: object) -> bool:
    indices = index if isinstance(index, tuple) else (index,)
    return any(isinstance(each, Tensor) and each.dtype == torch.bool for each in indices)


class Pass(NamedTuple):
    logits: Tensor
    attentions: list[str]
    operations: list[str]


class MetaModel:
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model = model = skeleton.build(config, dtype)
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.experts = [name for name, each in self.modules.items() if is_experts(each)]
        skeleton.compute_constants(model, META)
        skeleton.use_attention(model, skeleton.UNMASKED)
        for name, module in self.modules.items():
            if isinstance(module, nn.Conv1d):
                raise Unsupported(f"{name} is a convolution, which joins tokens outside attention")
            if name in self.experts:
                module.forward = lambda hidden_states, *_, **__: hidden_states.clone()
            elif "expert" in name and any(each.dim() > 2 for each in module.parameters(False)):
                raise Unsupported(f"{name} is not behind transformers' interface for experts")

    def run(self, count: int) -> Pass:
        names, attentions = {module: name for name, module in self.modules.items()}, []

        def attend(asked: Asked) -> Tensor:
            attentions.append(name := names[asked.module])
            check_options(name, asked)
            if asked.mask is not None:
                raise Unsupported(f"{name} makes a mask of its own")
            if any(each.shape[::2] != (1, count) for each in (asked.q, asked.k, asked.v)):
                raise Unsupported(f"{name} attends to something other than the tokens")
            return asked.v.new_empty(1, count, asked.q.shape[1], asked.v.shape[3])

        tokens = torch.zeros(count, dtype=torch.int64, device=META)
        with skeleton.attending(attend), _Operations() as operations:
            logits = self.model(**skeleton.inputs(tokens, tokens)).logits
        return Pass(logits, attentions, operations.names)


def is_experts(module: nn.Module) -> bool:
    """Whether it is behind transformers' interface for experts."""
    return hasattr(module, "_apply_gate")


def check_any_length(meta: MetaModel, outline: Outline, context: int) -> None:
    """All else is tried on a few tokens, and would miss what only a long request turns on."""
    if meta.run(context).operations != outline.operations:
        raise Unsupported(f"its code takes another path for {context:,} tokens than for a few")


def draw_outline(meta: MetaModel) -> Outline:
    modules, dtype, experts = meta.modules, meta.dtype, meta.experts
    with recording(meta.model) as calls:
        logits, attentions, operations = meta.run(TOKENS)
    if not attentions:
        raise Unsupported("none of its layers uses transformers' attention interface")
    bodies = [n for n, each in calls.items() if n and hasattr(each[0].output, "last_hidden_state")]
    body = min(bodies, key=len)
    output = calls[body][0].output
    unary = frozenset(n for n, each in calls.items() if all(_unary(c, dtype) for c in each))
    products = {}
    for name in (name for name in calls if name in unary and _multiplies(modules[name])):
        module, transposed = modules[name], isinstance(modules[name], Conv1D)
        outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
        rows = {each.output.numel() // outputs for each in calls[name]}
        by_token = name.startswith(f"{body}.") and rows == {TOKENS}
        products[name] = Product(outputs, inputs, module.bias is not None, transposed, by_token)
    hidden, vocab_size = output.last_hidden_state, logits.shape[2]
    return Outline(
        body, type(output), hidden, vocab_size, attentions, products, experts, unary, operations
    )


def _unary(call: Call, dtype: torch.dtype) -> bool:
    ends = call.sole_input, call.output
    return bool(call.args) and all(isinstance(x, Tensor) and x.dtype == dtype for x in ends)


def _multiplies(module: nn.Module) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or [*module.children(), *module.buffers()]:
        return False
    if module._parameters.keys() != {"weight", "bias"}:
        return False
    small, x = copy.copy(module), torch.arange(-8.0, 8.0).view(2, 8) * 100
    weight, bias = x.cos(), None if module.bias is None else torch.ones(2)
    small._parameters = {"weight": weight, "bias": bias}  # type: ignore[dict-item]
    try:
        return torch.allclose(small.forward(x), functional.linear(x, weight, bias))
    except RuntimeError:  # it depends on its real sizes
        return False
