"""Counts what a model with recurrent state would get from the cache, under each chat template.

python -m bench.boundaries FOLDER [--conversations 40]

The gateway's prompts go to the real scheduler, with no model. A request shares the longest prefix
that it has in common with an earlier prompt, and should get 90% of that from the cache.
"""

import argparse
import asyncio
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bench.histories import TOKENS, Json
from trunkline.bench.text import prose
from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.prompt.branches import shared_tokens
from trunkline.gateway.prompt.builder import Prompt, PromptBuilder
from trunkline.gateway.prompt.files import ModelFiles, read_model_files
from trunkline.gateway.request import Caller
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.checkpoint import resolve
from trunkline.shared.settings import Settings
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

_LIMITS = Limits(1, 4096, 32768, 8192, 1, 32768, state_pages=2)
_MARKUP = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<SPECIAL_\d+>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}


class Served(NamedTuple):
    shared: int
    cached: int

    @property
    def enough(self) -> bool:
        return self.cached >= 0.9 * self.shared


def chats(seed: int) -> Iterator[Json]:
    """The bodies of two conversations on one system prompt, turn by turn."""
    rng = random.Random(seed)
    topics = iter(rng.sample("ABCDEFGHIJKLMNOPQRSTUVWXYZ", 26) * 9)

    def text() -> str:
        return f"{next(topics)} {prose(rng, rng.choice([0, 3, 20, 150]))}".strip()

    def answer() -> Json:
        return {"role": "assistant", "content": text(), "reasoning_content": reasons and text()}

    reasons, system = rng.choice([True, None]), [{"role": "system", "content": text()}]
    fields: Json = {"chat_template_kwargs": rng.choice([{}, {"enable_thinking": False}])}
    if seed % 2:
        function = {"name": "weather", "description": text(), "parameters": _CITY}
        fields["tools"] = [{"type": "function", "function": function}]
    for _ in range(2):
        messages: list[Json] = [*system]
        for _ in range(3):
            messages.append({"role": "user", "content": text()})
            yield fields | {"messages": list(messages)}
            for _ in range(rng.randrange(3) if "tools" in fields else 0):
                id_, called = f"call{len(messages):05}", {"name": "weather", "arguments": "{}"}
                calls = [{"id": id_, "type": "function", "function": called}]
                messages.append(answer() | {"content": "", "tool_calls": calls})
                messages.append({"role": "tool", "content": text(), "tool_call_id": id_})
                yield fields | {"messages": list(messages)}
            messages.append(answer())


def with_template(files: ModelFiles, source: str) -> ModelFiles:
    """What looks like a special token in the template becomes one."""
    tokenizer = Tokenizer.from_str(files.tokenizer.to_str())
    tokenizer.add_special_tokens([*TOKENS.values(), *_MARKUP.findall(source)])
    tokenizer.add_tokens(["<think>", "</think>"])
    return replace(files, tokenizer=tokenizer, templates={"default": source}, named_tokens=TOKENS)


async def serve(files: ModelFiles, conversations: int, boundaries: bool = True) -> list[Served]:
    """Every request but the first on each system prompt."""
    builder, served = PromptBuilder(files, Settings()), []
    for seed in range(conversations):
        scheduler, earlier = Scheduler(_LIMITS), list[bytes]()
        for body in chats(seed):
            request = read_request(body, Caller("bench"))[1]
            prompt = await builder.build(
                request, request.prompts[0], _LIMITS.context_length, b"", with_boundaries=boundaries
            )
            cached = _cached_tokens(scheduler, prompt)
            if earlier:
                shared = max(shared_tokens(prompt.tokens, other) for other in earlier)
                served.append(Served(shared, cached))
            earlier.append(prompt.tokens)
    builder.close()
    return served


def _cached_tokens(scheduler: Scheduler, prompt: Prompt) -> int:
    job = Job(prompt.tokens, len(prompt), Sampling(1, 0), boundaries=prompt.boundaries)
    scheduler.add(request := Request(0, "", 0, job, np.array(prompt.ids(), np.int32)))
    while step := scheduler.schedule():
        scheduler.confirm(step.plan.sample_rows, np.zeros_like(step.plan.sample_rows))
    scheduler.remove(request)
    return request.cached_tokens or 0


def _summary(served: list[Served]) -> str:
    shared, cached = map(sum, zip(*served, strict=True))
    enough = sum(each.enough for each in served)
    return f"{enough} of {len(served)} requests got 90%; {cached / shared:.1%} of shared tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds templates as *.jinja")
    parser.add_argument("--conversations", type=int, default=40, help="seeded pairs of them")
    parser.add_argument("--tokenizer", default="ibm-granite/granite-4.0-350m", help="a model")
    parser.add_argument("--without", action="store_true", help="send no boundaries")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} has no *.jinja file")
    files, total = read_model_files(resolve(arguments.tokenizer, None, weights=False)), []
    for path in paths:
        own = with_template(files, path.read_text("utf-8-sig"))
        served = asyncio.run(serve(own, arguments.conversations, not arguments.without))
        total += served
        short = sorted({tuple(each) for each in served if not each.enough}, reverse=True)
        print(f"{path.stem:45}", _summary(served), *short[:3])
    print(f"{len(paths)} templates:", _summary(total))


if __name__ == "__main__":
    main()
