"""Train a small model and an EAGLE-3 head for it, serve them, and count the drafts that hold.

The text is Python's standard library and language reference, so no network is needed. One file in
twenty is held out, and the prompts come from those.
"""

import argparse
import gc
import random
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from bench import results
from bench.eagle_training import Head, mixed_precision, train
from bench.speculation import Engines, Run, run
from trunkline.bench.numbers import count, positive
from trunkline.protocol.sampling import Sampling
from trunkline.shared.checkpoint import resolve
from trunkline.shared.settings.speculation import SpeculationSettings

HELD_OUT = 20
TEMPERATURES = 0.0, 0.7, 1.0
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Size:
    characters: int  # of text
    vocab_size: int
    layers: int
    heads: int
    head_dim: int
    length: int  # of a training text; half is a prompt, and half its answer
    texts: int  # in a training step
    rate: float
    seconds: float  # for the model, and again for the head


SIZES = {  # on a GPU, the depth and width of Qwen3-0.6B
    "cuda": Size(12_000_000, 8192, 28, 8, 128, 512, 16, 1e-3, 30),
    "cpu": Size(2_000_000, 1024, 8, 3, 32, 128, 8, 3e-3, 60),
}


def documents(characters: int) -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    files = (
        f for f in sorted(root.rglob("*.py")) if NOT_LIBRARY.isdisjoint(f.relative_to(root).parts)
    )
    texts = [*{*topics.values()}, *(file.read_text("utf-8", "replace") for file in files)]
    texts.sort()
    random.Random(0).shuffle(texts)
    chosen = []
    while texts and characters > 0:
        chosen.append(texts.pop())
        characters -= len(chosen[-1])
    return chosen


def encode(folder: Path, texts: list[str]) -> Tensor:
    encoded = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch_fast(texts)
    return torch.tensor([token for each in encoded for token in each.ids])


def passages(tokens: Tensor, texts: int, length: int, device: str) -> Iterator[Tensor]:
    """Endless batches of them, from seeded places."""
    windows, rng = tokens.to(device).unfold(0, length, 1), torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (texts,), generator=rng)]


def new_model(folder: Path, texts: list[str], size: Size) -> Any:
    """With its tokenizer, which is saved in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, size.vocab_size, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    width = size.heads * size.head_dim
    config = LlamaConfig(
        vocab_size=size.vocab_size,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 4 if size.heads % 4 == 0 else 1,
        max_position_embeddings=size.length,
    )
    return AutoModelForCausalLM.from_config(config)


def prepare(args: argparse.Namespace, size: Size, device: str) -> tuple[Path, Tensor]:
    """Saves the head. Returns the model's folder, and the held-out tokens."""
    texts = documents(size.characters)
    held_out = texts[::HELD_OUT]
    del texts[::HELD_OUT]
    if args.model:
        folder = Path(resolve(args.model, None, weights=True))
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    else:
        model = new_model(folder := args.folder / "model", texts, size)
    model.to(device)
    seen, unseen = encode(folder, texts), encode(folder, held_out)
    batches, figures = passages(seen, size.texts, size.length, device), {}

    def loss(tokens: Tensor) -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    if not args.model:
        figures["model_tokens"] = train(model.parameters(), loss, batches, args.seconds, size.rate)
        model.save_pretrained(folder)
    head = Head(model.eval(), seen.bincount(minlength=model.config.vocab_size))
    figures["head_tokens"] = train(
        head.parameters(), lambda tokens: head.loss(model, tokens), batches, args.seconds, size.rate
    )
    head.save(args.folder / "head")
    sample = next(passages(unseen, 32, size.length, device))
    with torch.no_grad(), mixed_precision(sample.device):
        scores = {"loss": round(loss(sample).item(), 2), "agreement": head.agreement(model, sample)}
    results.append(args.results, {"device": device, "model": args.model, **figures, **scores})
    return folder, unseen


def repeated(answers: Sequence[Sequence[int]]) -> float:
    """The share of runs of four tokens that an answer has had before. Loops are easy to draft."""
    runs = [[*zip(each, each[1:], each[2:], each[3:], strict=False)] for each in answers]
    return round(1 - sum(len({*each}) for each in runs) / sum(map(len, runs)), 2)


def seconds(runs: Sequence[Run]) -> float:
    return sum(each.seconds for each in runs)


def same(runs: Sequence[Run], others: Sequence[Run]) -> int:
    return sum(one.answers == other.answers for one, other in zip(runs, others, strict=True))


@torch.inference_mode()
def measure(args: argparse.Namespace, folder: Path, prompts: list[list[int]]) -> None:
    """One request at a time, on each engine in turn.

    A step with drafts rounds otherwise, so answers are compared under deterministic inference too.
    """
    none, timed = SpeculationSettings(), SpeculationSettings("EAGLE3", str(args.folder / "head"))
    always = replace(timed, disable_speculative_timing=True)
    kinds = (none, False), (timed, False), (always, False), (none, True), (always, True)
    engines = [Engines(str(folder), each, 1, exact).drafting for each, exact in kinds]
    for engine in engines:
        run(engine, prompts[:1], Sampling(8, 0))  # warms up
    for temperature in TEMPERATURES:
        by_prompt = [
            [run(engine, [prompt], Sampling(len(prompt), seed, temperature)) for engine in engines]
            for seed, prompt in enumerate(prompts)
        ]
        plain, usual, drafting, *deterministic = zip(*by_prompt, strict=True)
        answers = [each.answers[0] for each in drafting]
        tokens, accepted = sum(map(len, answers)), sum(each.accepted for each in drafting)
        figures = {
            "temperature": temperature,
            "tokens": tokens,
            "repeated": repeated(answers),
            "acceptance": round(accepted / max(sum(each.drafted for each in drafting), 1), 3),
            "tokens_per_step": round(tokens / (tokens - accepted), 2),
            "plain_tokens_per_s": round(tokens / seconds(plain)),
            "speed_up": round(seconds(plain) / seconds(usual), 2),
            "if_always_drafting": round(seconds(plain) / seconds(drafting), 2),
            "same_answers": same(plain, drafting),
            "same_if_deterministic": same(*deterministic),
            "answers": len(answers),
        }
        results.append(args.results, figures)
    gc.unfreeze()  # or Triton, which the optimizer imports, reports leaks at exit


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size, parser = SIZES[device], argparse.ArgumentParser("python -m bench.eagle", None, __doc__)
    add = parser.add_argument
    add("--model", help="a Hub name or a folder, with Llama's layers; default: train one")
    add("--seconds", type=positive, default=size.seconds, help="of training, for each of the two")
    add("--heads", type=count, default=size.heads, help="of the trained model; sets its width")
    add("--prompts", type=count, default=8)
    add("--folder", type=Path, help="where to keep `model` and `head`")
    add("--results", type=Path, help="a file to append to")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or Path(scratch)
        folder, unseen = prepare(args, replace(size, heads=args.heads), device)
        measure(
            args, folder, next(passages(unseen, args.prompts, size.length // 2, "cpu")).tolist()
        )


if __name__ == "__main__":
    main()
