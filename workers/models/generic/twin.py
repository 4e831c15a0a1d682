"""A model with cheap random layers in place of its weights: enough to see what its code does.

It has the config's real sizes, runs on the host in float32, and takes little memory or time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.workers.device.traits import HOST
from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.outline import Outline, Product
from trunkline.workers.models.generic.skeleton import Unsupported

TOLERANCE = 2e-4


def distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Of each row, relative to its length. Infinite where a value is not a number."""
    gaps: Tensor = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return gaps.nan_to_num(torch.inf)


def close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool(distances(ours, theirs).max() < TOLERANCE)


def mostly_close(ours: Tensor, theirs: Tensor) -> bool:
    """[tokens, any], after all the layers. Rounding may have sent two to other experts."""
    return int((distances(ours, theirs) > 5 * TOLERANCE).sum()) <= 2


class _SparseProduct:
    """A linear layer in which each output reads two inputs."""

    def __init__(self, product: Product, noise: torch.Generator) -> None:
        self._starts = torch.randint(product.inputs, (2,), generator=noise).tolist()
        self._factors = 0.6 * torch.randn(2, product.outputs, generator=noise)
        self._product = product

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self._product[:2]
        if x.shape[-1] != inputs:
            raise ValueError(f"a layer of {inputs} inputs is given {x.shape[-1]}")
        repeated = x.tile(outputs // inputs + 2)
        first, second = (repeated[..., start : start + outputs] for start in self._starts)
        return (first * self._factors[0]).addcmul_(second, self._factors[1]).contiguous()


def _route_locally(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """In place of experts: something of each token's own input and choice."""
    if not top_k_index.sort().values.diff().all():
        raise Unsupported("a token may choose one expert twice")
    return hidden_states.roll(1, 1) * (top_k_weights * top_k_index.cos()).mean(1, keepdim=True)


class Twin:
    def __init__(self, config: Any, outline: Outline) -> None:
        self.model = model = skeleton.build(config, torch.float32)
        self.outline = outline
        self.noise = torch.Generator().manual_seed(0)
        self.modules: dict[str, Any] = dict(model.named_modules())
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                raise Unsupported(f"its {name} is a table of whole numbers, which is not read")
            if tensor.dim() < 2:
                skeleton.put(model, name, torch.zeros(tensor.shape))
        skeleton.compute_constants(model, HOST)  # and the vectors get their initial values
        skeleton.use_attention(model, skeleton.UNMASKED)
        for name, tensor in model.state_dict().items():
            if name.rpartition(".")[0] in outline.products:
                skeleton.put(model, name, torch.empty(0))  # as in the served model
            elif tensor.dim() < 2:
                tensor += 0.2 * self.normal(*tensor.shape) * (tensor.abs().mean() or 1)
            else:
                skeleton.put(model, name, self.random(tensor.shape))
        for name, product in outline.products.items():
            self.modules[name].forward = _SparseProduct(product, self.noise)
        for name in outline.experts:
            self.modules[name].forward = _route_locally
        self.halves = skeleton.Halves(model, outline.body, outline.output)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.noise)

    def random(self, shape: Sequence[int]) -> Tensor:
        """Its rows are overlapping stretches of one vector."""
        return (0.1 * self.normal(sum(shape))).as_strided(shape, [1] * len(shape))

    @contextmanager
    def forwards(self, replaced: dict[str, Callable[..., Any]]) -> Iterator[None]:
        """Some modules compute something else for a while."""
        kept = {name: self.modules[name].forward for name in replaced}
        for name, forward in replaced.items():
            self.modules[name].forward = forward
        try:
            yield
        finally:
            for name, forward in kept.items():
                self.modules[name].forward = forward

    @contextmanager
    def outputs(self, names: Iterable[str], change: Callable[[str, Any], Any]) -> Iterator[None]:
        """For a while, `change` sees these modules' outputs, and may return others."""
        by_module = {self.modules[name]: name for name in names}

        def hook(module: nn.Module, _: object, output: object) -> Any:
            return change(by_module[module], output)

        with ExitStack() as hooks:
            for module in by_module:
                hooks.enter_context(module.register_forward_hook(hook))
            yield
