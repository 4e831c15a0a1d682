"""Compare served pooling models with sentence-transformers and transformers, in float32.

Each embedder is served as published, and again as the installed sentence-transformers saves it.
That package is not a dependency: `pip install sentence-transformers`.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers  # type: ignore
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules  # type: ignore

from bench import results
from bench.server import RESULTS, exit_on_sigterm, free_port, spawn, trunkline
from trunkline.bench.client import FAILURES, Address, Json, fetch
from trunkline.bench.text import prose

TOLERANCE = 1e-4
EMBEDDERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
RERANKERS = ("cross-encoder/ms-marco-MiniLM-L6-v2",)
CLASSIFIERS = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER")
_RNG = random.Random(0)
TEXTS = [
    *("Oslo is the capital of Norway.", "  Spaces around, and\ta tab.\n", "a"),
    *("Größe, 東京 and 🙂", "Text with [SEP] and <pad> in it"),
    *(prose(_RNG, tokens) for tokens in (20, 150, 700)),
]


def answer(model: str, path: str, body: Json, log: Path) -> Json:
    recipe = trunkline("serve", model, "--device=cpu", "--allow-auto-truncate")
    address = Address("127.0.0.1", free_port())
    command = [word.replace("{port}", str(address.port)) for word in recipe.command]
    with spawn(command, log, recipe.env) as process:
        while process.alive:
            with contextlib.suppress(*FAILURES):
                fetch(address, "/health", limit=10).require_ok()
                break
            time.sleep(0.2)
        else:
            raise process.failure(f"{model} did not start")
        reply = fetch(address, path, body, limit=600)
    reply.require_ok()
    return reply.json()


def difference(ours: list[Any], theirs: Any) -> float:
    return max(float(np.abs(np.array(a) - b).max()) for a, b in zip(ours, theirs, strict=True))


def embedder(name: str, log: Path) -> Iterator[tuple[str, float]]:
    def compare(source: str, model: SentenceTransformer, prompt: str | None = None) -> float:
        body = {"input": TEXTS, "prompt_name": prompt}
        data = answer(source, "/v1/embeddings", body, log)["data"]
        expected = model.encode(TEXTS, prompt_name=prompt, batch_size=1)
        return difference([each["embedding"] for each in data], expected)

    model = SentenceTransformer(name, model_kwargs={"dtype": torch.float32})
    if len(model) > 2:  # or else it has made up the modules
        yield "as published", compare(name, model)
    size = model[0].auto_model.config.hidden_size
    pooling = modules.Pooling(size, ["mean", "max", "lasttoken"], include_prompt=False)
    stages = [model[0], pooling, modules.Dense(3 * size, 64), modules.Normalize()]
    with tempfile.TemporaryDirectory() as folder:
        SentenceTransformer(modules=stages, prompts={"query": "Query: "}).save(folder)
        saved = SentenceTransformer(folder)
        yield "saved with three modes, a dense layer and a prompt", compare(folder, saved, "query")


def reranker(name: str, log: Path) -> Iterator[tuple[str, float]]:
    model = CrossEncoder(name)
    pairs = [*zip(TEXTS[::-1], TEXTS, strict=True), (TEXTS[-1], TEXTS[-1])]
    body = {"queries": [query for query, _ in pairs], "documents": [text for _, text in pairs]}
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        for form, source in (("as published", name), ("saved again", folder)):
            scores = [each["score"] for each in answer(source, "/score", body, log)["data"]]
            yield form, difference(scores, model.predict(pairs))


@torch.no_grad()
def classifier(name: str, log: Path) -> Iterator[tuple[str, float]]:
    kind = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model = getattr(transformers, kind).from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenize = partial(tokenizer, truncation=True, max_length=512, return_tensors="pt")
    expected = [model(**tokenize(text)).logits[0].softmax(-1).numpy() for text in TEXTS]
    data = answer(name, "/pooling", {"input": TEXTS}, log)["data"]
    yield "as published", difference([each["data"] for each in data], expected)


def main() -> None:
    checks = dict.fromkeys(EMBEDDERS, embedder) | dict.fromkeys(RERANKERS, reranker)
    checks |= dict.fromkeys(CLASSIFIERS, classifier)
    parser = argparse.ArgumentParser(prog="python -m bench.sentences", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=checks, default=[*checks])
    parser.add_argument("--results", type=Path, default=RESULTS / "sentences.jsonl")
    args, worst = parser.parse_args(), 0.0
    exit_on_sigterm()
    for name in args.models:
        for form, found in checks[name](name, args.results.with_suffix(".log")):
            record = {"model": name, "form": form, "largest_difference": float(f"{found:.2g}")}
            results.append(args.results, record | {"reference": sentence_transformers.__version__})
            worst = max(worst, found)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
