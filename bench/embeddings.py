"""Measure an embedding server. Only `pack` needs the network, and the others take its folder.

pack: write MiniLM in eight bits, with some queries, passages and the CPU's scores for them
rankings: serve those weights, and compare the rankings with the CPU's
speed: serve BERT-base's shape, beside a peer and sentence-transformers in this process
growth: check that time and memory grow no faster than a request's texts
"""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from bench import limits, results
from bench.compare import graphics_card
from bench.growth import SLACK, Gateway
from bench.server import RESULTS, Process, Recipe, exit_on_sigterm, free_port, spawn, trunkline
from trunkline.bench.client import FAILURES, Address, Json, fetch
from trunkline.bench.driver import Target, closed_loop
from trunkline.bench.numbers import count, positive
from trunkline.bench.text import prose
from trunkline.bench.workloads import POOLING, Workload
from trunkline.shared.checkpoint import resolve

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROUTE = "/v1/embeddings"
# With several tokenizer processes, SGLang 0.5.13 fails on its first embedding.
SGLANG = (
    "{python} -m sglang.launch_server --model-path {model} --port {port} --is-embedding "
    "--dtype float16 --attention-backend triton --disable-radix-cache --chunked-prefill-size -1 "
    "--allow-auto-truncate --log-level warning"
)
BERT_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
QUERIES, PASSAGES, RANKS = 50, 200, 10
NEAR_TIE = 0.002  # of two cosines, which 16 bits may put in either order
BATCH_SIZES = (32, 128, 512)  # that sentence-transformers is tried with
WORDPIECES = 1.12  # that BERT's tokenizer makes of each of the load generator's tokens
_PATIENCE = 600.0  # seconds


@contextlib.contextmanager
def serving(recipe: Recipe, log: Path) -> Iterator[tuple[Address, Process]]:
    address, deadline = Address("127.0.0.1", free_port()), time.monotonic() + _PATIENCE
    command = [word.replace("{port}", str(address.port)) for word in recipe.command]
    with spawn(command, log, recipe.env) as process:
        while True:
            with contextlib.suppress(*FAILURES):
                embed(address, ["Hello"])
                break
            if not process.alive or time.monotonic() > deadline:
                raise process.failure(f"{recipe.name} did not start")
            time.sleep(0.2)
        yield address, process


def embed(address: Address, texts: list[str]) -> NDArray[np.float64]:
    reply = fetch(address, ROUTE, {"model": "default", "input": texts}, limit=_PATIENCE)
    reply.require_ok()
    return np.array([each["embedding"] for each in reply.json()["data"]])


def _ours(folder: Path, args: argparse.Namespace, *flags: str) -> Recipe:
    return trunkline("serve", str(folder), *flags, *shlex.split(args.ours))


def _log(args: argparse.Namespace, name: str = "trunkline") -> Path:
    path: Path = args.results
    return path.with_name(f"{path.stem}-{name}.log")


def _copy_configs(source: Path, target: Path) -> None:
    for file in [*source.glob("*.json"), *source.glob("1_Pooling/*.json")]:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


@contextlib.contextmanager
def _unpacked(packed: Path) -> Iterator[Path]:
    stored = load_file(packed / "int8.safetensors")
    weights = {
        name: each * stored[f"{name}:scale"] if f"{name}:scale" in stored else each
        for name, each in stored.items()
        if not name.endswith(":scale")
    }
    with tempfile.TemporaryDirectory() as scratch:
        _copy_configs(packed, Path(scratch))
        save_file(weights, Path(scratch, "model.safetensors"), {"format": "pt"})
        yield Path(scratch)


def _scores(recipe: Recipe, log: Path, corpus: Json) -> NDArray[np.float64]:
    """[queries, passages]. Queries go one by one, so that small steps run as well as large."""
    with serving(recipe, log) as (address, _):
        queries = np.concatenate([embed(address, [query]) for query in corpus["queries"]])
        return queries @ embed(address, corpus["passages"]).T


def _agreement(scores: NDArray[np.float64], expected: NDArray[np.float64]) -> Json:
    ours, theirs = (np.argsort(-each, axis=1)[:, :RANKS] for each in (scores, expected))
    at_ours, at_theirs = (np.take_along_axis(expected, each, 1) for each in (ours, theirs))
    return {
        "queries": len(scores),
        "same_first": int((ours[:, 0] == theirs[:, 0]).sum()),
        f"same_first_{RANKS}_in_order": int((ours == theirs).all(1).sum()),
        "widest_swap": float(np.abs(at_ours - at_theirs).max()),
        "largest_difference": float(np.abs(scores - expected).max()),
    }


def pack(args: argparse.Namespace) -> bool:
    source, stored = Path(resolve(MINILM, None, weights=True)), {}
    for name, weight in load_file(source / "model.safetensors").items():
        stored[name] = weight
        if weight.ndim == 2 and "position_" not in name and "token_type" not in name:
            scale = np.abs(weight).max(1, keepdims=True).clip(1e-12) / 127
            stored[name], stored[f"{name}:scale"] = np.rint(weight / scale).astype(np.int8), scale
    _copy_configs(source, args.folder)
    save_file(stored, args.folder / "int8.safetensors")

    rng = random.Random(0)
    corpus: Json = {
        "queries": [prose(rng, rng.randint(6, 20)) for _ in range(QUERIES)],
        "passages": [prose(rng, rng.randint(20, 160)) for _ in range(PASSAGES)],
    }
    with _unpacked(args.folder) as folder:
        scores = _scores(_ours(folder, args, "--device=cpu"), _log(args), corpus)
    exact = _scores(_ours(source, args, "--device=cpu"), _log(args), corpus)
    (args.folder / "rankings.json").write_text(json.dumps(corpus | {"scores": scores.tolist()}))
    size = sum(file.stat().st_size for file in args.folder.rglob("*"))
    record = {"bench": "pack", "megabytes": round(size / 1e6, 1)}
    results.append(args.results, record | {"against_unrounded": _agreement(scores, exact)})
    return True


def rankings(args: argparse.Namespace) -> bool:
    corpus = json.loads((args.folder / "rankings.json").read_text())
    with _unpacked(args.folder) as folder:
        scores = _scores(_ours(folder, args), _log(args), corpus)
    found = _agreement(scores, np.array(corpus["scores"]))
    record = {"bench": "rankings", "hardware": _hardware(), "flags": args.ours}
    results.append(args.results, record | found)
    return bool(found["widest_swap"] <= NEAR_TIE)


def _hardware() -> str:
    return f"{graphics_card() or 'no GPU'}, {len(os.sched_getaffinity(0))} cores"


def _write_bert(packed: Path, folder: Path, layers: int) -> Json:
    """MiniLM's tokenizer and tensors, with BERT-base's sizes and seeded numbers."""
    _copy_configs(packed, folder)
    small = json.loads((packed / "config.json").read_text())
    config: Json = small | BERT_BASE | {"num_hidden_layers": layers}
    sizes: dict[int, int] = {
        small[field]: config[field] for field in ("hidden_size", "intermediate_size")
    }
    rng, weights = np.random.default_rng(0), {}
    for name, each in load_file(packed / "int8.safetensors").items():
        if name.endswith((":scale", "_ids")) or (".layer." in name and ".layer.0." not in name):
            continue
        shape = [sizes.get(size, int(size)) for size in each.shape]
        for index in range(layers if ".layer." in name else 1):
            numbers = 0.02 * rng.standard_normal(shape, np.float32) + name.endswith("Norm.weight")
            weights[name.replace(".0.", f".{index}.")] = numbers.astype(np.float16)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    pooling = {"word_embedding_dimension": config["hidden_size"], "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 512}')
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float16"}))
    return config


def limit(config: Json, tokens: float) -> float:
    """An H100's texts a second, if only the products and attention took time."""
    hidden = config["hidden_size"]
    per_token = 2 * hidden * (4 * hidden + 2 * config["intermediate_size"]) + 4 * hidden * tokens
    return float(limits.FLOPS / (config["num_hidden_layers"] * per_token * tokens))


def _in_process(folder: Path, loads: dict[str, Workload], seconds: float) -> Iterator[Json]:
    """With its best batch size, on texts of the same kind. A CPU computes in float32."""
    from sentence_transformers import SentenceTransformer  # type: ignore

    model, rng = SentenceTransformer(str(folder)), random.Random(0)
    gpu = model.device.type == "cuda"
    model = model.half() if gpu else model.float()
    for name, load in loads.items():
        rates = {}
        for size in BATCH_SIZES if gpu else BATCH_SIZES[:1]:
            texts = [prose(rng, load.prompt_tokens) for _ in range(size * (8 if gpu else 1))]
            model.encode(texts, batch_size=size)  # cuDNN plans anew for each shape
            began, done = time.monotonic(), 0
            while (spent := time.monotonic() - began) < seconds / 2:
                done += len(model.encode(texts, batch_size=size))
            rates[size] = round(done / spent, 1)
        yield {"workload": name, "texts_s": max(rates.values()), "by_batch_size": rates}


def _cpu_seconds(server: Process) -> dict[str, float]:
    tiers = {tier: server.descendants(f"trunkline::{tier}") for tier in ("gateway", "worker")}
    return {tier: sum(sum(x.cpu_times()[:2]) for x in each) for tier, each in tiers.items()}


def speed(args: argparse.Namespace) -> bool:
    loads = {}
    for name in args.workloads:
        load = POOLING[name]
        words = round(load.prompt_tokens / WORDPIECES)
        loads[name] = replace(load, clients=args.clients or load.clients, prompt_tokens=words)
    ours: dict[str, float] = {}
    hardware, failed = _hardware(), False

    def report(server: str, figures: Json) -> None:
        name, rate = figures["workload"], figures["texts_s"]
        ratio = round(ours.setdefault(name, rate) / rate, 2) if rate else None
        record = {"bench": "speed", "hardware": hardware, "layers": args.layers, "server": server}
        results.append(args.results, record | figures | {"trunkline_ratio": ratio})

    with tempfile.TemporaryDirectory() as scratch:
        config = _write_bert(args.folder, folder := Path(scratch), args.layers)
        recipes = [_ours(folder, args)]
        if args.peer and (args.peer != SGLANG or importlib.util.find_spec("sglang")):
            line = args.peer.format(python=sys.executable, model=folder, port="{port}")
            environment = dict(each.split("=", 1) for each in args.peer_env)
            recipes.append(Recipe("peer", tuple(shlex.split(line)), environment))
        for recipe in recipes:
            with serving(recipe, _log(args, recipe.name.lower())) as (address, server):
                target = Target(address, processes=args.processes, patience=_PATIENCE, path=ROUTE)
                for name, load in loads.items():
                    began, before = time.monotonic(), _cpu_seconds(server)
                    found = closed_loop(target, load, name, args.seconds, 1)
                    spent = time.monotonic() - began
                    used = {tier: x - before[tier] for tier, x in _cpu_seconds(server).items()}
                    tokens, failed = found.mean_in / load.texts, failed or found.errors > 0
                    most = limit(config, tokens) if tokens and limits.CARD in hardware else None
                    figures = {
                        "workload": name,
                        "texts_s": found.out_tok_s,
                        "tokens_per_text": round(tokens, 1),
                        "share_of_limit": most and round(found.out_tok_s / most, 3),
                        "p50_ms": found.ttft_p50_ms,
                        "cores": {tier: round(x / spent, 3) for tier, x in used.items() if x},
                        "client_cpu": found.client_cpu,
                        "error": found.first_error,
                    }
                    report(recipe.name, figures)
        if importlib.util.find_spec("sentence_transformers"):  # last: clients fork, and CUDA cannot
            batched = {name: load for name, load in loads.items() if load.texts > 1}
            for figures in _in_process(folder, batched, args.seconds):
                report("sentence-transformers", figures)
    return not failed


def growth(args: argparse.Namespace) -> bool:
    rng, costs = random.Random(0), {}
    for texts in (200, 2000):  # each on a fresh server, whose peak no earlier request has raised
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(_unpacked(args.folder))
            recipe = _ours(folder, args, "--tokenizer-worker-num=1")
            address, server = stack.enter_context(serving(recipe, _log(args)))
            tiers = {
                tier: Gateway(address, server.descendants(f"trunkline::{tier}")[0])
                for tier in ("gateway", "worker")
            }
            embed(address, [prose(rng, 50) for _ in range(40)])  # one whole step
            before = {tier: (x.cpu_seconds(), x.megabytes()) for tier, x in tiers.items()}
            for each in tiers.values():
                each.forget_peak()
            began = time.monotonic()
            embed(address, [prose(rng, 50) for _ in range(texts)])
            cost = costs[texts] = {"seconds": round(time.monotonic() - began, 2)}
            for tier, each in tiers.items():
                cost[f"{tier}_cpu_s"] = round(each.cpu_seconds() - before[tier][0], 2)
                cost[f"{tier}_added_mb"] = round(each.megabytes("VmHWM") - before[tier][1], 1)
        results.append(args.results, {"bench": "growth", "texts": texts} | cost)
    floors = {name: 2.0 if name.endswith("_mb") else 0.05 for name in cost}  # of what shows
    return all(costs[2000][x] <= 10 * SLACK * max(costs[200][x], floors[x]) for x in floors)


def main() -> None:
    commands = {each.__name__: each for each in (pack, rankings, speed, growth)}
    parser = argparse.ArgumentParser(
        prog="python -m bench.embeddings",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, ["embed", "embed-long", "embed-one"]
    add("command", choices=commands)
    add("folder", type=Path)
    add("--ours", default="", help="more flags for Trunkline")
    add("--results", type=Path, default=RESULTS / "embeddings.jsonl")
    add("--peer", default=SGLANG, help="its command, with {model} and {port}; empty for none")
    add("--peer-env", action="append", default=[], metavar="NAME=VALUE")
    add("--workloads", nargs="+", choices=names, default=names)
    add("--seconds", type=positive, default=10.0)
    add("--processes", type=count, default=6, help="of the load generator")
    add("--clients", type=count, help="in place of each workload's")
    add("--layers", type=count, default=BERT_BASE["num_hidden_layers"])
    args = parser.parse_args()
    exit_on_sigterm()
    sys.exit(not commands[args.command](args))


if __name__ == "__main__":
    main()
