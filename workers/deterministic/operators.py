"""Replaces those of torch's operators whose rounding depends on the rest of the batch.

A library chooses a product's or a sum's order by the whole shape. The CPU computes a tensor's last
few values apart from the others, by other formulas. A collective's order goes by place in a buffer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trunkline.workers.runner.interface import Runner
from trunkline.workers.scheduler.plan import Ints, Plan

# [..., tokens, inputs], [..., inputs, outputs] -> a contiguous [..., tokens, outputs]
Matmul: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class InvariantOperators(TorchFunctionMode):
    """Within it, the layers' calls to torch come here."""

    def __init__(self, matmul: Matmul) -> None:
        def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            out = matmul(x, weight.T)
            return out if bias is None else out.add_(bias)

        self._replacements: Mapping[object, Callable[..., Any]] = {
            functional.linear: linear,
            torch.bmm: lambda x, weight, *, out: out.copy_(matmul(x, weight)),
            Tensor.matmul: matmul,
            Tensor.__matmul__: matmul,
            Tensor.sum: _sum,
            Tensor.norm: _norm,
            dist.all_reduce: _all_reduce,
            torch.sigmoid: _sigmoid,
            Tensor.sigmoid: _sigmoid,
            Tensor.sigmoid_: lambda x: x.copy_(_sigmoid(x)),
            functional.silu: _silu,
            functional.gelu: _gelu,
            functional.softplus: lambda x: x.relu().add_(x.abs().neg_().exp_().log1p_()),
            Tensor.add_: lambda x, y, alpha=1: x.add_(y if alpha == 1 else y * alpha),
            Tensor.addcmul_: lambda x, y, z: x.add_(y * z),
            torch.addcmul: lambda x, y, z, *, out: torch.add(x, y * z, out=out),
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


class InvariantRunner:
    def __init__(self, runner: Runner, operators: InvariantOperators) -> None:
        self._runner = runner
        self._operators = operators
        self.last_tokens = runner.last_tokens

    @property
    def hidden(self) -> Tensor:
        return self._runner.hidden

    def forward(self, plan: Plan) -> None:
        with self._operators:
            self._runner.forward(plan)

    def logits(self, tokens: Ints) -> Tensor:
        with self._operators:
            return self._runner.logits(tokens)


def _sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """Adds one half to the other, until one value is left."""
    if not x.is_floating_point():
        return x.sum(dim, keepdim)
    size = x.shape[dim]
    terms = functional.pad(x.movedim(dim, -1).float(), (0, (1 << (size - 1).bit_length()) - size))
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, dim=-1))
    return (terms.movedim(-1, dim) if keepdim else terms[..., 0]).to(x.dtype)


def _norm(x: Tensor, *, p: str, dim: int, keepdim: bool, dtype: torch.dtype) -> Tensor:
    assert p == "fro"
    return _sum(x.to(dtype).square(), dim, keepdim).sqrt_()


def _all_reduce(x: Tensor, *, op: object, group: dist.ProcessGroup | None, async_op: bool) -> None:
    """Each rank adds up its share of the values, in the order of the ranks."""
    assert op == dist.ReduceOp.SUM and not async_op
    ranks = dist.get_world_size(group)
    if ranks <= 2:  # two terms have one sum
        dist.all_reduce(x, group=group)
        return
    shares = functional.pad(x.flatten(), (0, -x.numel() % ranks)).view(ranks, -1)
    terms = torch.empty_like(shares)
    dist.all_to_all_single(terms, shares, group=group)
    dist.all_gather([*shares], reduce(torch.add, terms.float()).to(x.dtype), group)
    x.copy_(shares.flatten()[: x.numel()].view_as(x))


def _sigmoid(x: Tensor) -> Tensor:
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def _silu(x: Tensor, *, inplace: bool) -> Tensor:
    assert not inplace
    return _sigmoid(x.float()).mul_(x).to(x.dtype)


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    assert approximate == "tanh"
    wide = x.float()
    inner = wide.square().mul_(0.044715).add_(1).mul_(wide).mul_(2 * math.sqrt(2 / math.pi))
    return _sigmoid(inner).mul_(wide).to(x.dtype)
