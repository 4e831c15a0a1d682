"""Times a dense layer in each quantized scheme: `python -m bench.quantized`.

Each figure is one Llama-3.1-8B layer but for its attention: two norms and four products, in a
replayed CUDA graph.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bench.kernels import DTYPE, microseconds
from trunkline.workers.kernels.cuda import CudaKernels
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.layers.parts import GatedMlp, Linear, Norm
from trunkline.workers.layers.quant import QuantLinear, QuantMlp
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.parameters import Matrix
from trunkline.workers.weights.quantization.packing import Shard, empty_weight
from trunkline.workers.weights.quantization.weight import StoredWeight, to_fp8

HIDDEN, QKV, FEATURES, LAYERS = 4096, 6144, 14336, 4
SHAPES = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * FEATURES, HIDDEN), (HIDDEN, FEATURES)
SCHEMES = "bf16", "fp8", "fp8-blocks", "int8", "int4"


def random_matrix(outputs: int, inputs: int, device: torch.device) -> Tensor:
    return torch.randn((outputs, inputs), dtype=DTYPE, device=device).mul_(inputs**-0.5)


def random_quantized(scheme: str, outputs: int, inputs: int, device: torch.device) -> QuantWeight:
    weight = to_fp8(random_matrix(outputs, inputs, device))
    codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8, device=device)
    groups = weight.scales().expand(-1, inputs // 128)
    if scheme == "fp8-blocks":
        weight = replace(weight, block=(128, 128), scales=lambda: groups[::128])
    elif scheme == "int8":
        signed = codes.view(torch.int8)
        weight = replace(weight, element="int8", values=lambda: signed, activations="int8")
    elif scheme == "int4":
        halves, zeros = codes[:, : inputs // 2], 7 + codes[:, ::128] % 2
        weight = StoredWeight("uint4", lambda: halves, (1, 128), lambda: 25 * groups, lambda: zeros)
    shard = Shard(weight, range(outputs), range(inputs))
    held = empty_weight([shard], None, DTYPE, device)
    shard.write(held, 0)
    return held


def random_layer(scheme: str, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    kernels, ones = CudaKernels(device), torch.ones(HIDDEN, dtype=DTYPE, device=device)
    first, second = Norm(kernels, ones, 1e-5), Norm(kernels, ones, 1e-5)
    qkv: Callable[[Tensor], Tensor]
    out: Callable[[Tensor], Tensor]
    mlp: Callable[[Tensor], Tensor]
    if scheme == "bf16":
        plain = [Linear(kernels, Matrix(random_matrix(*shape, device)), None) for shape in SHAPES]
        qkv, out, mlp = plain[0], plain[1], GatedMlp(plain[2], plain[3], Group.single())
    else:
        assert kernels.quant is not None
        weights = [random_quantized(scheme, *shape, device) for shape in SHAPES]
        held = [QuantLinear(kernels.quant, weight, None) for weight in weights]
        qkv, out, mlp = held[0], held[1], QuantMlp(held[2], held[3], Group.single())
        first.reader, second.reader = held[0].input, held[2].input

    def layer(x: Tensor, residual: Tensor) -> Tensor:
        attended = qkv(first(x, residual)[0]).flatten()[: x.numel()].view_as(x)
        return mlp(second(out(attended), residual)[0])

    return layer


def forward(layers: list[Callable[[Tensor, Tensor], Tensor]], x: Tensor, residual: Tensor) -> None:
    for layer in layers:
        x = layer(x, residual)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.quantized", description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 16, 64, 128, 256, 512, 2048))
    args, device = parser.parse_args(), torch.device("cuda:0")
    print("µs per layer, by tokens in the step:", *args.tokens)
    for scheme in args.schemes:
        layers = [random_layer(scheme, device) for _ in range(LAYERS)]
        steps = [torch.randn((2, n, HIDDEN), dtype=DTYPE, device=device) for n in args.tokens]
        times = [microseconds(partial(forward, layers, *step), LAYERS) for step in steps]
        print(scheme, *(f"{time:.0f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
