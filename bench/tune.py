"""Measures the best tiles for the experts' products on this GPU: `python -m bench.tune`.

It updates the GPU's file in `workers/kernels/tiles/`, which workers read at start.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import msgspec
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from bench.kernels import microseconds
from trunkline.workers.kernels.experts import Pairs
from trunkline.workers.kernels.interface import Experts
from trunkline.workers.kernels.tiles import Choice, Tile, Tuning, read_tuning, tuning_file

# experts, experts per token, hidden size, an expert's size on one rank
SHAPES = [
    "128,8,2048,768",  # Qwen3-30B-A3B
    "32,8,1024,512",  # Granite 3.1 1B
    "32,4,2880,2880",  # gpt-oss-20b
    "8,2,4096,14336",  # Mixtral 8x7B
    "256,8,7168,256",  # DeepSeek-V3 over eight ranks
]
TOKENS = (1, 8, 64, 256, 640, 2048)
TILES = [
    Tile(16, 32, 256, 4, 4),
    Tile(16, 32, 128, 2, 5),
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 3),
    Tile(64, 64, 64, 4, 4),
    Tile(64, 128, 64, 4, 3),
    Tile(128, 64, 64, 8, 4),
    Tile(128, 128, 64, 8, 4),
]
ROUTINGS = 3  # timed in turn, so that a few experts' weights do not stay in L2

Product = Callable[[Pairs, Tensor, Tile], Tensor]


def time_tile(product: Product, routings: list[Pairs], x: Tensor, tile: Tile) -> float:
    try:
        launch = lambda: [product(pairs, x, tile) for pairs in routings]  # noqa: E731
        return microseconds(launch, len(routings), repeats=2)
    except OutOfResources:
        return math.inf


def tune(count: int, top_k: int, hidden: int, size: int) -> list[Choice]:
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    experts = Experts(random(count, 2 * size, hidden), random(count, hidden, size))
    choices = []
    for tokens in TOKENS:
        load = tokens * top_k / count
        ids = torch.rand(ROUTINGS, tokens, count, device="cuda").topk(top_k).indices.int()
        routings = [Pairs(each.clone(), experts) for each in ids]
        tiles = [tile for tile in TILES if min(load / 4, 64) <= tile.rows <= max(8 * load, 16)]
        best = [
            min((time_tile(product, routings, x, tile), tile) for tile in tiles)
            for product, x in (
                (Pairs.up, random(tokens, hidden)),
                (Pairs.down, random(tokens * top_k, size)),
            )
        ]
        print(f"{hidden} x {size}, {tokens} tokens:", *(f"{t:.0f} µs {tuple(b)}" for t, b in best))
        choices.append(Choice(hidden, size, load, best[0][1], best[1][1]))
    return choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="EXPERTS,TOP_K,HIDDEN,SIZE")
    shapes = [[int(n) for n in shape.split(",")] for shape in parser.parse_args().shapes]
    name = torch.cuda.get_device_name()
    choices = (read_tuning(name) or Tuning(1, [])).choices
    for count, top_k, hidden, size in shapes:
        choices = [choice for choice in choices if (choice.hidden, choice.size) != (hidden, size)]
        choices += tune(count, top_k, hidden, size)
        lines = b",\n".join(msgspec.json.encode(choice) for choice in choices)
        tuning_file(name).write_bytes(b'{"version": 1, "choices": [\n%b\n]}\n' % lines)


if __name__ == "__main__":
    main()
