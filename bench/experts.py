"""Times one layer of experts in each format on this GPU: `python -m bench.experts`."""

import argparse
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from bench.kernels import microseconds
from trunkline.workers.kernels.cuda import CudaKernels
from trunkline.workers.kernels.interface import Experts
from trunkline.workers.kernels.quant_weight import (
    BLOCK,
    ActivationType,
    Element,
    QuantWeight,
    Role,
    Stack,
    Stacks,
)

DTYPE = torch.bfloat16
TOKENS = (1, 16, 256, 2048)
ROUTINGS = 4  # timed in turn, so that a few experts' weights do not stay in L2
# The element, the inputs that share a scale (0 for all), and what activations are quantized to.
FORMATS: Mapping[str, tuple[Element, int, ActivationType | None] | None] = {
    "bf16": None,
    "fp8": ("e4m3", 0, "e4m3"),
    "fp8-blocks": ("e4m3", BLOCK, "e4m3"),
    "int8": ("int8", 0, "int8"),
    "int4": ("uint4", 128, None),
    "mxfp4": ("e2m1", 32, None),
}


def random_weight(name: str, rows: int, inputs: int, device: str) -> Tensor | QuantWeight:
    if (scheme := FORMATS[name]) is None:
        return torch.randn((rows, inputs), dtype=DTYPE, device=device).mul_(inputs**-0.5)
    element, group, activations = scheme
    narrow, group = element in ("uint4", "e2m1"), group or inputs
    raw = torch.randint(256, (rows, inputs >> narrow), dtype=torch.uint8, device=device)
    if element == "e4m3":
        values = raw.bitwise_and_(0xBF).view(torch.float8_e4m3fn)  # no NaN
    else:
        values = raw.view(torch.int16 if narrow else torch.int8)
    span = BLOCK if (element, group) == ("e4m3", BLOCK) else 1
    scales = torch.full((-(-rows // span), -(-inputs // group)), 2.0**-9, device=device)
    if narrow:
        scales = (scales.log2() + 127).byte() if element == "e2m1" else scales.to(DTYPE)
    return QuantWeight(element, values, group, scales, activations=activations, span=span)


def random_experts(name: str, count: int, hidden: int, size: int, device: str = "cuda") -> Experts:
    def stack(role: Role, outputs: int, inputs: int) -> Tensor | Stacks:
        weight = random_weight(name, count * outputs, inputs, device)
        if isinstance(weight, Tensor):
            return weight.view(count, outputs, inputs)
        members = torch.arange(count, dtype=torch.int32, device=device)
        return Stacks((count, outputs, inputs), (Stack(role, members, weight),))

    return Experts(stack("gate_up", 2 * size, hidden), stack("down", hidden, size))


def time_layer(kernels: CudaKernels, experts: Experts, tokens: int, top_k: int) -> float:
    count, hidden, _ = experts.down.shape
    x = torch.randn((tokens, hidden), dtype=DTYPE, device="cuda")
    weights, ids = torch.rand(ROUTINGS, tokens, count, device="cuda").topk(top_k)
    layers = [partial(kernels.experts, x, each.int(), weights[0].clone(), experts) for each in ids]
    return microseconds(lambda: [layer() for layer in layers], ROUTINGS, repeats=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument(
        "--shape",
        default="128,8,2048,768",
        metavar="EXPERTS,TOP_K,HIDDEN,SIZE",
        help="Default: Qwen3-30B-A3B's.",
    )
    options, kernels = parser.parse_args(), CudaKernels(torch.device("cuda"))
    count, top_k, hidden, size = map(int, options.shape.split(","))
    print(f"{'µs for tokens':14}", *(f"{tokens:6}" for tokens in TOKENS))
    for name in options.formats:
        torch.manual_seed(0)
        experts = random_experts(name, count, hidden, size)
        times = [time_layer(kernels, experts, tokens, top_k) for tokens in TOKENS]
        print(f"{name:14}", *(f"{time:6.0f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
