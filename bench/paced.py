"""A worker without a model: it speaks the wire protocol and gives each request a token a step.

It measures gateways apart from any GPU. It ignores grammars, logprobs and stop tokens.
"""

import argparse
import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer

from trunkline.bench.numbers import positive
from trunkline.bench.text import prose
from trunkline.protocol.wire import Abort, Finish, Finished, Load, Output, Submit, WorkerInfo
from trunkline.shared.checkpoint import resolve, tokenizer_fingerprint
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings.pool import PoolSettings
from trunkline.workers.link import Gone, Link

CONTEXT_LENGTH, MOST_RUNNING = 32768, 4096


@dataclass
class Requests:
    """Of one gateway."""

    last_step: dict[int, int] = field(default_factory=dict)  # by number
    ending: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by step
    accepted: list[int] = field(default_factory=list)


class PacedWorker:
    def __init__(self, link: Link, text: list[int]) -> None:
        self._link = link
        self._text = np.array(text, np.int32)
        self._gateways: dict[str, Requests] = defaultdict(Requests)
        self._step = 0

    def receive(self, timeout: float) -> None:
        for gateway, command in self._link.receive(timeout):
            match command:
                case Submit(number, job):
                    generated = len(job.tokens) // 4 - job.prompt_length
                    last = self._step + max(job.sampling.max_tokens - generated, 1) - 1
                    requests = self._gateways[gateway]
                    requests.last_step[number] = last
                    requests.ending[last].append(number)
                    requests.accepted.append(number)
                case Abort(numbers):
                    for number in numbers:
                        self._gateways[gateway].last_step.pop(number, None)
                case Gone():
                    self._gateways.pop(gateway, None)

    def step(self) -> None:
        load = Load(running=sum(len(requests.last_step) for requests in self._gateways.values()))
        for gateway, requests in self._gateways.items():
            running, ending = requests.last_step, requests.ending.pop(self._step, [])
            if running:
                numbers = np.fromiter(running, np.int64, len(running))
                output = Output(
                    load,
                    accepted=[number for number in requests.accepted if number in running],
                    numbers=numbers.tobytes(),
                    tokens=self._text[(numbers + self._step) % len(self._text)].tobytes(),
                    finished=[
                        Finished(number, Finish.LENGTH)
                        for number in ending
                        if running.pop(number, None) is not None
                    ],
                )
                self._link.send(gateway, output)
            requests.accepted.clear()
        self._link.progress(load)
        self._step += 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.paced", description=__doc__)
    parser.add_argument("model", help="a Hub name or a folder; only its tokenizer is read")
    parser.add_argument("endpoint", help="such as ipc:///tmp/paced")
    parser.add_argument("--step-ms", type=positive, default=10.0)
    args = parser.parse_args()
    folder = resolve(args.model, None, weights=False)
    tokenizer = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
    info = WorkerInfo(
        tokenizer_fingerprint=tokenizer_fingerprint(folder),
        weights_fingerprint="paced",
        vocab_size=tokenizer.get_vocab_size(),
        context_length=CONTEXT_LENGTH,
        page_size=PAGE_SIZE,
        total_pages=MOST_RUNNING * CONTEXT_LENGTH // PAGE_SIZE,
        max_running_requests=MOST_RUNNING,
        lark=True,
    )
    text = tokenizer.encode(prose(random.Random(0), 4096), add_special_tokens=False).ids
    worker = PacedWorker(Link(args.endpoint, PoolSettings(), info), text)
    due = time.monotonic()
    while True:
        due = max(due + args.step_ms / 1e3, time.monotonic())
        time.sleep(max(due - time.monotonic(), 0))  # like a real worker, deaf during a step
        worker.receive(0)
        worker.step()


if __name__ == "__main__":
    main()
