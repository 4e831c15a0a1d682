"""A dense model's perplexity in each format, on the CPU: `python -m bench.perplexity`.

Each format is written as a checkpoint and read by the server's loader. The CPU computes in float32,
so the rounding of activations that a GPU does is simulated. The text is Python's own documentation.
"""

import argparse
import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from bench.rounded import FP8, SCHEMES, in_8_bits, spread, write_rounded
from trunkline.shared.checkpoint import resolve
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.interface import NetworkAttention
from trunkline.workers.attention.sparse.plain import plain_backend
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.layers.parts import Projection
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group
from trunkline.workers.runner.plain import batch_of
from trunkline.workers.scheduler.groups import pages_for
from trunkline.workers.scheduler.plan import Plan

CPU = torch.device("cpu")
TOPICS = ("execmodel", "objects", "exceptions", "import", "formatstrings", "comparisons")


class Case(NamedTuple):
    scheme: str | None = None
    activations: tuple[torch.dtype, int] | None = None  # and the inputs for each scale; 0 for all
    quantization: str | None = None
    cache: torch.dtype | None = None


CASES: Mapping[str, Case] = {
    "unquantized": Case(),
    "fp8-at-load": Case(None, (FP8, 0), quantization="fp8"),
    "fp8-tensor": Case("fp8-tensor", (FP8, 0)),
    "fp8-blocks": Case("fp8-blocks", (FP8, 128)),
    "int8": Case("int8", (torch.int8, 0)),
    "int8-weights": Case("int8"),
    "int4": Case("int4"),
    "awq": Case("awq"),
    "gptq": Case("gptq"),
    "w4afp8": Case("w4afp8"),
    "mxfp4": Case("mxfp4"),
    "cache-e4m3": Case(cache=FP8),
    "cache-e5m2": Case(cache=torch.float8_e5m2),
}


@dataclass(frozen=True)
class RoundedInputs:
    projection: Projection
    dtype: torch.dtype
    group: int

    def __call__(self, x: Tensor) -> Tensor:
        return self.projection(self._rounded(x))

    def gated(self, x: Tensor) -> Tensor:
        return self.projection.gated(self._rounded(x))

    def _rounded(self, x: Tensor) -> Tensor:
        values, scales = in_8_bits(x, self.dtype, (1, self.group))
        return values.float() * spread(scales, (1, self.group), x)


class Unpacked(PlainKernels):
    def pack(self, weight: Tensor) -> Tensor:
        return weight  # packing pays off only in decoding


def load(folder: Path, case: Case) -> LanguageModel:
    def adapt(projection: Projection, *_: object) -> Projection:
        return RoundedInputs(projection, *case.activations) if case.activations else projection

    settings = ModelSettings(quantization=case.quantization)
    with TemporaryDirectory() as rounded:
        if case.scheme:
            write_rounded(folder, SCHEMES[case.scheme], Path(rounded))
        stored = rounded if case.scheme else folder
        return load_model(stored, settings, CPU, Unpacked(), Group.single(), adapt).model


def losses(model: LanguageModel, tokens: Sequence[int], cache: torch.dtype | None) -> Tensor:
    """Of each token but the first."""
    ids, pages = np.array(tokens, np.int32), pages_for(len(tokens))
    positions, zero = np.arange(len(tokens), dtype=np.int32), np.zeros(1, np.int32)
    plan = Plan(zero, zero, zero + len(tokens), ids, positions, zero, zero)
    table, caches = np.arange(pages, dtype=np.int32)[None], []
    for layer in model.attention_layers:
        slots = torch.empty((pages, PAGE_SIZE, layer.cache.values), dtype=cache or model.dtype)
        caches.append(LayerCache(slots, torch.from_numpy(table), table, group=0))
    attention = NetworkAttention(model.attention_layers, caches, plain_backend)
    attention.prepare(plan)
    logits = model.logits(model.forward(batch_of(plan, attention, CPU))[:-1])
    return functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=512, help="from the start of each topic")
    args = parser.parse_args()
    folder = Path(resolve(args.model, None, weights=True))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [tokenizer.encode(topics[name]).ids[: args.tokens] for name in TOPICS]
    print(f"{sum(map(len, texts)):,} tokens of Python {platform.python_version()}'s documentation")
    baseline = None
    for name in args.cases:
        model = load(folder, CASES[name])
        loss = torch.cat([losses(model, text, CASES[name].cache) for text in texts])
        del model
        baseline = loss if baseline is None else baseline
        change, error = (loss - baseline).mean(), (loss - baseline).std() / math.sqrt(len(loss))
        print(f"{name:14}{loss.mean().exp():8.2f}{change.expm1():+9.1%} ± {error:.1%}", flush=True)


if __name__ == "__main__":
    main()
