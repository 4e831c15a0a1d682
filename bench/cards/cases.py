"""What launches the kernels: workers as they start, and the operators that a start leaves out.

Sizes are those of published models, with few layers. The worker's own code picks every tile.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.cards.absent import DEVICE
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.lora import LoraSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.kernels.fp8 import widen_pages
from trunkline.workers.build import build_rank
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.cuda import CudaKernels
from trunkline.workers.kernels.interface import Experts, Sequences
from trunkline.workers.kernels.quant_weight import BLOCK, QuantWeight, Stack, Stacks
from trunkline.workers.kernels.quantized import block_experts
from trunkline.workers.kv_cache.kernels import CudaPageOperators
from trunkline.workers.parallel.group import Group
from trunkline.workers.runner.graphs import capture_sizes
from trunkline.workers.weights.dummy import RandomTensors

Json = dict[str, Any]

HIDDEN, DTYPE = 4096, torch.bfloat16
LLAMA: Json = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": HIDDEN,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
}
LATENT: Json = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "head_dim": 64,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 2048,
}
MAMBA: Json = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 14336,
}
# Each also runs with a cache in FP8.
ATTENTION: dict[str, Json] = {
    "heads of 128": {},
    "heads of 64, sinks and experts": {
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 64,
        "head_dim": 64,
        "intermediate_size": 2880,
    },
    "heads of 256, and the delta rule": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    "heads of 512": {
        "architectures": ["Gemma4ForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "latent attention": LATENT,
    "sparse attention": LATENT | {"architectures": ["DeepseekV32ForCausalLM"]},
}
MODELS: dict[str, Json] = {
    "64 heads to one": {"num_attention_heads": 64, "num_key_value_heads": 1},
    "latent attention with 16 heads": LATENT
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
    "Mamba with keys of 128": MAMBA | {"mamba_d_state": 128},
    "Mamba with keys of 256": MAMBA | {"mamba_d_state": 256},
}
# The element, the inputs to a scale, the scales' type, and the other fields of `QuantWeight`.
SCHEMES: dict[str, tuple[Any, int, torch.dtype, Json]] = {
    "FP8 by channel": ("e4m3", HIDDEN, torch.float32, {"activations": "e4m3"}),
    "FP8 in blocks": ("e4m3", BLOCK, torch.float32, {"activations": "e4m3", "span": BLOCK}),
    "FP8 weights": ("e4m3", HIDDEN, torch.float32, {}),
    "INT8": ("int8", HIDDEN, torch.float32, {"activations": "int8"}),
    "INT8 in blocks": ("int8", BLOCK, torch.float32, {"activations": "int8", "span": BLOCK}),
    "INT8 weights": ("int8", 128, DTYPE, {"zeros": True}),
    "INT4 in act-order": ("uint4", 128, DTYPE, {"zeros": True, "order": True}),
    "MXFP4": ("e2m1", 32, torch.uint8, {}),
    "NVFP4": ("nvfp4", 16, torch.uint8, {"factors": True}),
}
EXPERTS, TOP_K = 8, 2


class Refused(Exception):
    """A worker would not start with this, and says why."""


def cases() -> dict[str, Callable[[], None]]:
    found: dict[str, Callable[[], None]] = {}
    for name, config in ATTENTION.items():
        found[name] = partial(_start, config)
        found[f"{name}, cached in FP8"] = partial(_start, config, cache="fp8")
    found |= {name: partial(_start, config) for name, config in MODELS.items()}
    found["LoRA"] = partial(_start, {}, lora=True)
    for name, config in (ATTENTION | MODELS).items():
        if name != "sparse attention":
            found[f"{name}, deterministic"] = partial(_start, config, deterministic=True)
    found["other operators"] = _other_operators
    for scheme in SCHEMES:
        found[scheme] = partial(_quantized_layers, scheme)
        found[f"{scheme}, experts"] = partial(_quantized_experts, scheme)
    return found


def _empty(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def _start(
    config: Json, *, cache: str = "auto", lora: bool = False, deterministic: bool = False
) -> None:
    engine = EngineSettings(kernels="portable", disable_cuda_graph=True, max_total_tokens=32768)
    if cache == "fp8":
        has_e4m3 = traits_of(DEVICE).capability >= (8, 9)
        engine = replace(engine, kv_cache_dtype="fp8_e4m3" if has_e4m3 else "fp8_e5m2")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(RandomTensors, "read"):
        Path(folder, "config.json").write_text(json.dumps(LLAMA | config))
        settings = Settings(
            model=ModelSettings(
                folder, load_format="dummy", enable_deterministic_inference=deterministic
            ),
            engine=engine,
            lora=LoraSettings(enable_lora=lora, max_lora_rank=64 if lora else None),
        )
        launch = WorkerLaunch(settings, folder, 0, "", device=str(DEVICE))
        with mock.patch.object(torch.Tensor, "equal", return_value=False):  # so every tile is tried
            build_rank(launch, Group.single())


def _other_operators() -> None:
    kernels, x, weight = CudaKernels(DEVICE, portable=True), _empty(64, HIDDEN), _empty(HIDDEN)
    kernels.layer_norm(x, x, weight, weight, 1e-5)
    kernels.rotate(x.view(64, -1, 128), _empty(64, 128, dtype=torch.float32))
    if traits_of(DEVICE).hopper:
        q, bounds = _empty(64, 16, 72), _empty(2, dtype=torch.int32)
        kernels.attend_packed(q, q, q, Sequences(bounds, 64), 1.0)
        cache = _empty(2, 2, 8, PAGE_SIZE, 128, dtype=torch.float8_e4m3fn)
        widen_pages(cache, bounds, _empty(2, 8, dtype=torch.float32), cache.to(DTYPE))
    operators, run = CudaPageOperators(), _empty(4, 64, 65536, dtype=torch.uint8)
    rows, pages = _empty(2, 4 * 65536, dtype=torch.uint8), _empty(2, 2, dtype=torch.int32)
    operators.copy(run, pages)
    for gather in (False, True):
        operators.move(run, rows, pages[0], 0, gather=gather)


def _weight(scheme: str, kernels: CudaKernels, outputs: int, members: int = 1) -> QuantWeight:
    element, group, scale_type, fields = SCHEMES[scheme]
    rows, wide = outputs * members, {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}.get(element)
    values = _empty(rows, HIDDEN if wide else HIDDEN // 4, dtype=wide or torch.int16)
    scales = _empty(rows // fields.get("span", 1), HIDDEN // group, dtype=scale_type)
    tensors = {
        "zeros": _empty(*scales.shape, dtype=torch.int8),
        "order": _empty(members * HIDDEN, dtype=torch.int32),
        "factors": _empty(rows, dtype=torch.float32),
    }
    given: Json = {key: tensors.get(key, value) for key, value in fields.items()}
    weight = QuantWeight(element, values, group, scales, **given)
    assert kernels.quant
    try:
        kernels.quant.check(weight)
    except ValueError as error:
        raise Refused(error) from None
    return weight


def _quantized_layers(scheme: str) -> None:
    """The gate and up of an 8B model: the smallest steps are split by inputs, and the rest not."""
    kernels = CudaKernels(DEVICE, portable=True)
    weight = _weight(scheme, kernels, 2 * LLAMA["intermediate_size"])
    assert kernels.quant
    for tokens in capture_sizes(1024):
        kernels.quant.linear(_empty(tokens, HIDDEN), weight, None, gated=True)
    kernels.quant.linear(_empty(2, HIDDEN), _weight(scheme, kernels, HIDDEN), None, gated=False)
    if weight.activations:
        x = _empty(2, HIDDEN)
        kernels.quant.add_norm(x, x, _empty(HIDDEN), 1e-5, weight)
        kernels.quant.gate(_empty(2, 2 * HIDDEN), weight)


def _quantized_experts(scheme: str) -> None:
    kernels, members = CudaKernels(DEVICE, portable=True), _empty(EXPERTS, dtype=torch.int32)
    gate_up, down = (_weight(scheme, kernels, n * HIDDEN, EXPERTS) for n in (2, 1))
    experts = Experts(
        Stacks((EXPERTS, 2 * HIDDEN, HIDDEN), (Stack("gate_up", members, gate_up),)),
        Stacks((EXPERTS, HIDDEN, HIDDEN), (Stack("down", members, down),)),
    )
    for tokens in (16, 256, 1024):  # a load for each tile
        routes = [_empty(tokens, TOP_K, dtype=each) for each in (torch.int32, torch.float32)]
        kernels.experts(_empty(tokens, HIDDEN), routes[0], routes[1], experts)
    if traits_of(DEVICE).hopper and (both := block_experts.suited(experts)):
        with mock.patch.object(torch.ops, "sgl_kernel"):  # the kernels around its product
            block_experts.run(_empty(tokens, HIDDEN), None, routes[0], routes[1], *both)
