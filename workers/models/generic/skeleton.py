"""A model of transformers' without weights, and how to run it on an attention of our choice."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

META = torch.device("meta")
# Names of attention implementations. Under the first, transformers makes no mask at all.
UNMASKED, DESCRIBED = "trunkline", "trunkline_described"


class Unsupported(ValueError):
    """Why a model cannot run this way, as a clause."""


class Mask(NamedTuple):
    """Stands for a mask under DESCRIBED."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (sequence, head, query, key)


@dataclass(frozen=True, slots=True)
class Asked:
    """A call of transformers' attention interface."""

    module: nn.Module
    q: Tensor  # [1, heads, tokens, size]
    k: Tensor
    v: Tensor
    mask: object
    options: Mapping[str, Any]


Attend: TypeAlias = Callable[[Asked], Tensor]  # -> [1, tokens, heads, size of V]

_attend: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(Asked(module, q, k, v, attention_mask, options)), None


def _mask(mask_function: Any, **_: Any) -> Mask:
    return Mask(mask_function)


AttentionInterface.register(UNMASKED, _attention)
AttentionInterface.register(DESCRIBED, _attention)
AttentionMaskInterface.register(DESCRIBED, _mask)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def build(config: Any, dtype: torch.dtype) -> Any:
    """All its tensors are on the meta device."""
    with META:
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )
    wide = [*(model._keep_in_fp32_modules_strict or ())]
    wide += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    for name, tensor in model.state_dict().items():
        if any(re.search(each.replace("*", ".*"), name) for each in wide):
            put(model, name, tensor.float())
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # which reads the tokens
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
    return model.eval().requires_grad_(False)


def use_attention(model: nn.Module, implementation: str) -> None:
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = implementation  # type: ignore[union-attr]


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    """In place of a parameter or a buffer."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    held: Any = owner._parameters if attribute in owner._parameters else owner._buffers
    held[attribute] = tensor


def compute_constants(model: Any, device: torch.device) -> list[Tensor]:
    """The buffers that no checkpoint holds, such as RoPE's frequencies."""
    stored = model.state_dict()
    names = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in names:
        put(model, name, torch.zeros_like(model.get_buffer(name), device=device))
    if device != META:
        model.initialize_weights()  # as `from_pretrained` does; it passes over meta tensors
    for module in model.modules():
        # From here on RoPE does not follow a step's length. The context ends before it would.
        if isinstance(kinds := getattr(module, "rope_type", None), dict):
            module.rope_type = {layers: _fixed(kind) for layers, kind in kinds.items()}
        elif isinstance(kinds, str):
            module.rope_type = _fixed(kinds)
    return [model.get_buffer(name) for name in names]


def _fixed(rope_type: str) -> str:
    return "default" if "dynamic" in rope_type or rope_type == "longrope" else rope_type


def inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """A step's tokens pass as one sequence. Only the attention knows where requests part."""
    return {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}


class Halves:
    """A model cut after its body, so that only some tokens need pass what makes logits."""

    def __init__(self, model: nn.Module, body: str, output: Callable[..., object]) -> None:
        """`output` is the class of what the body returns."""
        self._model = model
        self._body = model.get_submodule(body)
        self._run_body = self._body.forward
        self._output = output

    def hidden(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden: Tensor = self._run_body(**inputs(tokens, positions)).last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        self._body.forward = lambda *_, **__: self._output(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        finally:
            self._body.forward = self._run_body
        return logits
