"""Repeats one seeded request under changing load, and counts its distinct results.

It starts the server without --enable-deterministic-inference and then with it, and also reports
the share of each workload's speed that the mode keeps. Other flags go to the server.
"""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import load, results
from bench.server import RESULTS, ServerFailed, exit_on_sigterm, serve, trunkline
from trunkline.bench.client import Address, fetch
from trunkline.bench.driver import Target
from trunkline.bench.numbers import count
from trunkline.bench.text import prose

FLAG = "--enable-deterministic-inference"
START_SECONDS = 600
STAGGER_SECONDS = 0.2  # over which a wave's requests arrive
REQUEST = {"seed": 7, "temperature": 1.0, "top_p": 0.9, "logprobs": 2}
NEIGHBOURS: tuple[dict[str, Any], ...] = {}, {"logprobs": 5}, {"frequency_penalty": 0.5}


def repeat(address: Address, args: argparse.Namespace, runs: int) -> dict[str, int]:
    """In waves, from one request alone to --clients. Half the runs can hit the prefix cache."""
    rng, answers = random.Random(0), list[Any]()
    request = REQUEST | {"prompt": prose(rng, args.prompt_tokens), "max_tokens": args.max_tokens}

    def ask(fields: dict[str, Any], delay: float) -> Any:
        time.sleep(delay)
        body = {"model": "default", "ignore_eos": True} | fields
        reply = fetch(address, "/v1/completions", body, limit=START_SECONDS)
        reply.require_ok()
        return reply.json()["choices"][0]["logprobs"]

    def neighbour() -> dict[str, Any]:
        prompt = prose(rng, rng.randint(1, 2 * args.prompt_tokens))
        fields = {"prompt": prompt, "max_tokens": rng.randint(1, 2 * args.max_tokens)}
        return fields | rng.choice(NEIGHBOURS)

    with ThreadPoolExecutor(args.clients) as threads:
        while len(answers) < runs:
            size = round(args.clients ** rng.random()) if answers else 1
            copies = min(rng.randint(-(-size // 2), size), runs - len(answers))
            salts = (rng.choice(["shared", f"{rng.random()}"]) for _ in range(copies))
            wave = [request | {"cache_salt": salt} for salt in salts]
            wave += [neighbour() for _ in range(size - copies)]
            delays = [rng.uniform(0, STAGGER_SECONDS) for _ in wave]
            answers += [*threads.map(ask, wave, delays)][:copies]
    return {
        "runs": runs,
        "distinct_tokens": len({tuple(each["tokens"]) for each in answers}),
        "distinct_results": len({*map(json.dumps, answers)}),
    }


def measure(args: argparse.Namespace, flags: list[str], runs: int) -> dict[str, Any]:
    recipe, figures = trunkline("serve", args.model, *flags), dict[str, Any]()
    with serve(recipe, RESULTS / "determinism.log", START_SECONDS) as server:
        target = Target(server.address, "default", args.processes, args.patience)
        for text in args.workloads:
            summary = load.measure(target, load.read_method(args), text, args.seed, "").summary
            if summary.errors:
                raise server.process.failure(f"{summary.errors} requests of {text} failed")
            figures[text] = summary.out_tok_s
        return figures | repeat(server.address, args, runs)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.determinism", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("model")
    add("--workloads", nargs="*", type=load.workload, default=["single", "batch"])
    add("--runs", type=count, default=1000, help="with the mode; a tenth as many without")
    add("--clients", type=count, default=256, help="the most requests in a wave")
    add("--prompt-tokens", type=count, default=600)
    add("--max-tokens", type=count, default=64)
    add("--results", type=Path, help="a file to append to")
    load.add_method_flags(parser)
    args, flags = parser.parse_known_args()
    exit_on_sigterm()
    try:
        usual = measure(args, flags, -(-args.runs // 10))
        ours = measure(args, [*flags, FLAG], args.runs)
    except ServerFailed as error:
        print(error, file=sys.stderr)
        return 1
    kept = {text: round(ours[text] / usual[text], 3) for text in args.workloads}
    record = {"model": Path(args.model).name, "without": usual, "with": ours, "speed_kept": kept}
    results.append(args.results, record)
    return int(ours["distinct_results"] != 1)


if __name__ == "__main__":
    sys.exit(main())
