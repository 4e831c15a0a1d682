"""Finds the modules that compute just what one of our fused layers does, by trying them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trunkline.workers.kernels.interface import Experts
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.attention import Shape
from trunkline.workers.models.generic.checks import random_step, run_locally
from trunkline.workers.models.generic.outline import TOKENS, Call, attend_locally, recording
from trunkline.workers.models.generic.skeleton import Asked, Unsupported
from trunkline.workers.models.generic.twin import Twin, close, mostly_close

# Of the rows of an input: the small ones show an epsilon, and the large ones a clamp.
_SCALES = torch.logspace(-4, 4, TOKENS)[:, None]


class RmsNorm(NamedTuple):
    size: int
    eps: float
    offset: float  # added to its weight


class Rotary(NamedTuple):
    """A module that returns RoPE's cosines and sines, and a call of it."""

    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def table(self, model: nn.Module, positions: Tensor) -> Tensor:
        """As `AttentionLayer.rope`, at these positions."""

        def adapted(given: object) -> object:
            if not isinstance(given, Tensor):
                return given
            if given.is_floating_point():  # which gives only the type and the device
                return positions.new_zeros(1, dtype=torch.float32)
            return positions.expand(*given.shape[:-1], -1)

        options = {key: adapted(value) for key, value in self.options.items()}
        both = model.get_submodule(self.name)(*map(adapted, self.args), **options)
        return torch.cat([each[0, :, : each.shape[2] // 2] for each in both], dim=1).float()


class PlainAttention(NamedTuple):
    """`q_proj`, `k_proj` and `v_proj`, perhaps `q_norm` and `k_norm`, perhaps RoPE, and `out`."""

    out: str
    norm: RmsNorm | None
    rotary: Rotary | None


class ExpertsKind(NamedTuple):
    gated: bool
    limit: float | None = None
    gelu: bool = False


@dataclass(frozen=True)
class Patterns:
    """By the modules' names."""

    norms: Mapping[str, RmsNorm]
    mlps: Mapping[str, tuple[str, str, str]]  # the names of the gate, up and down within it
    attentions: Mapping[str, PlainAttention]
    experts: Mapping[str, ExpertsKind]

    def fuses(self, name: str) -> bool:
        """Whether this module's parent is replaced whole."""
        parent = name.rpartition(".")[0]
        return parent in self.mlps or parent in self.attentions


def find_patterns(twin: Twin, shapes: list[Shape], context: int) -> Patterns:
    outline = twin.outline
    experts = {name: _experts_kind(twin, name) for name in outline.experts}
    norms = {name: norm for name in sorted(outline.unary) if (norm := _rms_norm(twin, name))}
    mlps = {name: mlp for name in sorted(outline.unary) if (mlp := _gated_mlp(twin, name))}
    step = random_step(twin, context)
    with recording(twin.model) as calls:
        expected = run_locally(twin, step)
    attentions, formulas = {}, {}
    for name, shape in zip(outline.attentions, shapes, strict=True):
        if outline.attentions.count(name) == 1 and (
            plain := _attention_parts(twin, name, shape, norms, calls)
        ):
            for each in dict.fromkeys([plain.rotary is not None, False]):
                kind = plain if each else plain._replace(rotary=None)
                formula = partial(_attend_plainly, twin, name, shape, kind, step.positions)
                if _agrees(twin, name, calls[name][0], formula):
                    attentions[name], formulas[name] = kind, formula
                    break
    try:  # later layers may have needed something else of these, such as their K and V
        with twin.forwards(dict(formulas)):
            whole = mostly_close(run_locally(twin, step), expected)
    except (LookupError, TypeError, ValueError, AttributeError):
        whole = False
    return Patterns(norms, mlps, attentions if whole else {}, experts)


def _experts_kind(twin: Twin, name: str) -> ExpertsKind:
    """Tries the module's own loop over its experts, each cut to a few features."""
    module, features = copy.copy(twin.modules[name]), 4
    gated, first = module.has_gate, "gate_up_proj" if module.has_gate else "up_proj"
    if module.state_dict().keys() == {first, "down_proj"} and not module.is_transposed:
        count, hidden, _ = module.down_proj.shape
        up = twin.random((count, (1 + gated) * features, hidden))
        down = twin.random((count, hidden, features))
        module._parameters = {first: up, "down_proj": down}
        x, weights = twin.normal(TOKENS, hidden) * _SCALES, twin.normal(TOKENS, 2)
        ids = torch.tensor([0, count - 1]).expand(TOKENS, -1)
        expected = type(module).forward(module, x, ids, weights)
        limits = [each for key, each in vars(module).items() if key.endswith("limit")]
        kinds = [ExpertsKind(gated, each) for each in (None, *limits)]
        for kind in (*kinds, ExpertsKind(gated, gelu=True)):
            if close(
                PlainKernels().experts(x, ids, weights, Experts(up, down, **kind._asdict())),
                expected,
            ):
                return kind
    raise Unsupported(f"{name} are not plain SwiGLU, GeGLU or squared ReLU experts")


def _rms_norm(twin: Twin, name: str) -> RmsNorm | None:
    module = twin.modules[name]
    tensors = module.state_dict()
    if tensors.keys() != {"weight"} or module.weight.dim() != 1 or name in twin.outline.products:
        return None
    size = len(module.weight)
    x = twin.normal(1, TOKENS, size) * _SCALES
    for eps in (each for key, each in vars(module).items() if "eps" in key):
        for offset in (0, 1) if isinstance(eps, float) else ():
            if close(module(x), torch.rms_norm(x, [size], module.weight + offset, eps)):
                return RmsNorm(size, eps, offset)
    return None


def _products_in(twin: Twin, name: str, others: tuple[str, ...] = ()) -> list[str]:
    """Its children that are products, if they and those others hold all its weights."""
    owners = dict.fromkeys(key.partition(".")[0] for key in twin.modules[name].state_dict())
    own = [each for each in owners if each not in others]
    products = [twin.outline.products.get(f"{name}.{each}") for each in own]
    return own if all(each and each.by_token and not each.transposed for each in products) else []


def _gated_mlp(twin: Twin, name: str) -> tuple[str, str, str] | None:
    module, layers = twin.modules[name], _products_in(twin, name)
    for gate, up, down in permutations(layers) if len(layers) == 3 else ():
        first, second, last = (twin.outline.products[f"{name}.{n}"] for n in (gate, up, down))
        if first == second and last[:3] == (first.inputs, first.outputs, first.bias):
            x, run = twin.normal(1, TOKENS, first.inputs) * _SCALES, dict(module.named_children())
            if close(module(x), run[down](functional.silu(run[gate](x)) * run[up](x))):
                return gate, up, down
    return None


def _attention_parts(
    twin: Twin,
    name: str,
    shape: Shape,
    norms: Mapping[str, RmsNorm],
    calls: Mapping[str, list[Call]],
) -> PlainAttention | None:
    """If it has the parts of a plain attention, and no others."""
    layers = _products_in(twin, name, ("q_norm", "k_norm"))
    outs = [each for each in layers if each not in ("q_proj", "k_proj", "v_proj")]
    if len(layers) != 4 or len(outs) != 1:
        return None
    q, k, v, out = (
        twin.outline.products[f"{name}.{each}"] for each in ("q_proj", "k_proj", "v_proj", *outs)
    )
    widths = shape.heads * shape.size, shape.kv_heads * shape.size
    if (q.outputs, k.outputs) != widths or k != v or q[1:] != k[1:] or out[:2] != q[1::-1]:
        return None
    norm = norms.get(f"{name}.q_norm")
    if norm != norms.get(f"{name}.k_norm") or (norm and norm.size != shape.size):
        return None
    if not norm and not _products_in(twin, name):
        return None
    given = [*calls[name][0].args, *calls[name][0].options.values()]
    rotaries = (
        Rotary(other, call.args, call.options)
        for other, made in calls.items()
        for call in made
        if isinstance(call.output, tuple)
        and [each.dim() for each in call.output if isinstance(each, Tensor)] == [3, 3]
        and not twin.modules[other].state_dict()
        and any(call.output is each for each in given)
    )
    return PlainAttention(outs[0], norm, next(rotaries, None))


def _agrees(twin: Twin, name: str, call: Call, formula: Callable[..., tuple[Tensor, None]]) -> bool:
    if not isinstance(call.output, tuple) or call.output[1:] != (None,):
        return False
    if not (call.args or "hidden_states" in call.options):
        return False
    x = twin.normal(*call.output[0].shape) * _SCALES.roll(-TOKENS // 2, 0)
    args = (x, *call.args[1:]) if call.args else ()
    options = call.options if call.args else call.options | {"hidden_states": x}
    with skeleton.attending(attend_locally):
        return close(formula(x)[0], twin.modules[name](*args, **options)[0])


def _attend_plainly(
    twin: Twin,
    name: str,
    shape: Shape,
    kind: PlainAttention,
    positions: Tensor,
    hidden_states: Tensor,
    *_: object,
    **__: object,
) -> tuple[Tensor, None]:
    module = twin.modules[name]
    q, k, v = (
        project(hidden_states).unflatten(2, (-1, shape.size)).transpose(1, 2)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if kind.norm:
        q, k = module.q_norm(q), module.k_norm(k)
    if kind.rotary:
        cos, sin = kind.rotary.table(twin.model, positions).chunk(2, dim=1)
        for each in (q, k):
            low, high = each[..., : 2 * cos.shape[1]].chunk(2, dim=3)
            low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    mixed = attend_locally(Asked(module, q, k, v, None, {}))
    return module.get_submodule(kind.out)(mixed.flatten(2)), None
