"""Compare the served CPU path with transformers' `generate`, on the same cores.

Both decode greedily in float32, prompts included, on fresh prompts of one length, so that
`generate` wastes nothing on padding. They take turns, so that a busy machine slows both alike.
"""

import argparse
import asyncio
import os
import random
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from bench import results
from bench.server import RESULTS, ServerFailed, exit_on_sigterm, serve, trunkline
from trunkline.bench.client import CHAT, Address, Client, Json
from trunkline.bench.numbers import count
from trunkline.bench.text import prose
from trunkline.bench.workloads import chat_request
from trunkline.shared.checkpoint import resolve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, ANSWER_TOKENS = 96, 128


async def served_tokens(address: Address, chats: list[list[Json]], length: int) -> int:
    client = Client(address)
    options = {"temperature": 0, "ignore_eos": True}
    bodies = [chat_request("default", chat, length) | options for chat in chats]
    replies = await asyncio.gather(*(client.request(CHAT, body, limit=600) for body in bodies))
    client.close()
    for reply in replies:
        reply.require_ok()
    return sum(reply.usage()["completion_tokens"] for reply in replies)


class Reference:
    def __init__(self, folder: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def tokens(self, chats: list[list[Json]], length: int) -> int:
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        with torch.inference_mode():
            output = self._model.generate(
                **inputs, do_sample=False, min_new_tokens=length, max_new_tokens=length
            )
        return int(output.numel() - inputs["input_ids"].numel())


def compare(address: Address, reference: Reference, streams: int, rounds: int) -> Json:
    rng = random.Random(streams)
    ours, theirs = [], []
    for length in [4, *[ANSWER_TOKENS] * rounds]:  # the first is a warm-up
        chats = [[{"role": "user", "content": prose(rng, PROMPT_TOKENS)}] for _ in range(streams)]
        began = time.monotonic()
        tokens = asyncio.run(served_tokens(address, chats, length))
        ours.append(round(tokens / (time.monotonic() - began), 1))
        began = time.monotonic()
        tokens = reference.tokens(chats, length)
        theirs.append(round(tokens / (time.monotonic() - began), 1))
    return {
        "streams": streams,
        "trunkline_tok_s": ours[1:],
        "generate_tok_s": theirs[1:],
        "ratio": round(median(ours[1:]) / median(theirs[1:]), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--streams", type=count, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--results", type=Path, default=RESULTS / "cpu.jsonl")
    args = parser.parse_args()
    exit_on_sigterm()
    folder = resolve(args.model, None, weights=True)
    reference = Reference(folder)
    setup = {"version": results.VERSION, "model": args.model, "cores": len(os.sched_getaffinity(0))}
    recipe = trunkline("serve", folder, "--device", "cpu", "--dtype", "float32")
    try:
        with serve(recipe, args.results.with_suffix(".log"), 300) as server:
            for streams in args.streams:
                figures = compare(server.address, reference, streams, args.rounds)
                results.append(args.results, setup | figures)
    except ServerFailed as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
