"""Run Trunkline and then a peer on one checkpoint, and print their figures side by side."""

import argparse
import datetime
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench import limits, load, report, results
from bench.results import Launch, Record
from bench.server import RESULTS, Recipe, Server, ServerFailed, exit_on_sigterm, serve, trunkline
from trunkline.bench.driver import Target
from trunkline.bench.numbers import positive
from trunkline.bench.workloads import STANDARD, WORKLOADS
from trunkline.shared.checkpoint import resolve
from trunkline.shared.child import StartupError

SGLANG = (
    "{python} -m sglang.launch_server --model-path {model} --port {port} "
    "--attention-backend flashinfer --tokenizer-worker-num 6 --detokenizer-worker-num 3 "
    "--enable-mixed-chunk --cuda-graph-max-bs 512 --log-level warning"
)
CPU_WORKLOADS = ("single", "streams")
PRECISION = {"--quantization": "{}", "--kv-cache-dtype": "kv-{}"}  # and their words in a label
NEAR = 0.05  # a ratio this close to its target is measured again


def graphics_card() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    return names.partition("\n")[0]


class Comparison:
    def __init__(self, args: argparse.Namespace, folder: Path, card: str) -> None:
        self.records: list[Record] = []
        self.complete = True
        self._args, self._method = args, load.read_method(args)
        labels = (PRECISION[flag].format(value) for flag, value in args.precision.items())
        self._model = "-".join([Path(args.model).resolve().name, *labels])
        self._path: Path = args.results or RESULTS / f"{self._model}.jsonl"
        self._deadline = time.monotonic() + args.time_limit
        self._hardware = f"{card or 'no GPU'}, {len(os.sched_getaffinity(0))} cores"
        bounded = limits.CARD in card and not args.precision
        self._config = json.loads((folder / "config.json").read_text()) if bounded else {}

    def run(self, recipe: Recipe, workloads: Iterable[str]) -> None:
        log = self._path.with_name(f"{self._path.stem}-{recipe.name.lower()}.log")
        limit = min(self._args.start_limit, self._deadline - time.monotonic())
        try:
            with serve(recipe, log, limit) as server:
                self._launched(recipe, server.launch_seconds)
                for turn, text in enumerate(workloads):
                    self._measure(recipe.name, server, text, turn)
        except ServerFailed as error:
            self._launched(recipe, None, str(error).partition("\n")[0])
            self._lost(f"{recipe.name}: {error}")

    def near_targets(self) -> Iterator[str]:
        rows = report.by_workload(self.records)
        for text, target in self._args.repeat_near.items():
            ratio = report.ratio(rows[self._model, text], self._args.peer_name)
            if ratio and abs(ratio / target - 1) <= NEAR:
                yield text

    def _measure(self, name: str, server: Server, text: str, turn: int) -> None:
        needed = self._method.search_seconds if text.endswith("@max") else self._method.seconds
        spare = self._deadline - time.monotonic() - needed
        if spare < 5 or not server.process.alive:
            reason = "no time is left" if spare < 5 else server.process.failure("it has exited")
            return self._lost(f"{name} skips {text}: {reason}")
        patience = min(self._args.patience, spare)
        target = Target(server.address, "default", self._args.processes, patience)
        try:
            record = load.measure(target, self._method, text, f"{self._args.seed} {turn}", name)
        except Exception:  # the other workloads, and a peer's slow start, are worth keeping
            return self._lost(f"{name} lost {text}: {traceback.format_exc()}")
        record.model = self._model
        if text in WORKLOADS:
            record.limit = limits.limit(self._config, WORKLOADS[text])
        self.complete &= not record.summary.errors
        return self._keep(record)

    def _launched(self, recipe: Recipe, seconds: float | None, error: str = "") -> None:
        command = shlex.join([Path(recipe.command[0]).name, *recipe.command[1:]])
        date, seconds = datetime.date.today().isoformat(), seconds and round(seconds, 2)
        self._keep(Launch(self._model, recipe.name, command, self._hardware, date, seconds, error))

    def _keep(self, record: Record) -> None:
        self.records.append(record)
        results.append(self._path, record)

    def _lost(self, message: str) -> None:
        self.complete = False
        print(message, file=sys.stderr, flush=True)


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def targets(text: str) -> dict[str, float]:
    pairs = map(assignment, text.split(","))
    return {load.workload(name): positive(value) for name, value in pairs}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    add = parser.add_argument
    add("model", help="a Hub name or a folder")
    add("workloads", nargs="*", type=load.workload, help="as in bench.load; default: the standard")
    add("--ours", default="", metavar="FLAGS", help="for trunkline serve: --ours='--dp-size 2'")
    for flag in PRECISION:
        add(flag, dest=flag, metavar="TYPE", help="for both servers; results are labelled with it")
    add("--peer", metavar="COMMAND", help=f"default: {SGLANG}")
    add("--peer-name", default="SGLang")
    add("--peer-env", type=assignment, action="append", default=[], metavar="NAME=VALUE")
    add("--only", choices=["ours", "peer"])
    add(
        "--repeat-near",
        type=targets,
        default={},
        metavar="NAME=RATIO,...",
        help="measure both servers again where the ratio is within 5%% of the one given",
    )
    add("--results", type=Path, help="a file to append to, with the logs beside it")
    add("--start-limit", type=positive, default=300, help="seconds for a server to start")
    add("--time-limit", type=positive, default=3600, help="seconds for the whole command")
    load.add_method_flags(parser)
    args = parser.parse_intermixed_args()
    # Also when they come in --ours, or a figure in 8 bits would pass for one in 16.
    inner = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in PRECISION:
        inner.add_argument(flag, dest=flag, default=vars(args)[flag])
    given, args.ours = inner.parse_known_args(shlex.split(args.ours))
    args.precision = {flag: value for flag, value in vars(given).items() if value}
    return args


def shared_flags(args: argparse.Namespace) -> list[str]:
    return [word for pair in args.precision.items() for word in pair]


def peer_recipe(args: argparse.Namespace, folder: Path) -> Recipe | None:
    if args.only == "ours":
        return None
    if not (args.peer or args.peer_env or args.only or importlib.util.find_spec("sglang")):
        print("SGLang is not installed, so Trunkline runs alone; see --peer.", file=sys.stderr)
        return None
    words = shlex.split(args.peer or SGLANG)
    command = (w.replace("{python}", sys.executable).replace("{model}", str(folder)) for w in words)
    return Recipe(args.peer_name, (*command, *shared_flags(args)), dict(args.peer_env))


def main() -> int:
    args = parse_arguments()
    exit_on_sigterm()
    try:
        dummy = any(word.endswith("dummy") for word in args.ours)  # as `--load-format`
        folder = Path(resolve(args.model, None, weights=not dummy))
    except StartupError as error:
        raise SystemExit(str(error)) from None
    card = graphics_card()
    workloads = args.workloads or list(STANDARD if card else CPU_WORKLOADS)
    comparison = Comparison(args, folder, card)
    ours = trunkline("serve", str(folder), *args.ours, *shared_flags(args))
    peer = peer_recipe(args, folder)
    again: list[str] = []

    def peer_workloads() -> Iterator[str]:
        yield from workloads
        again.extend(comparison.near_targets())  # while the peer, slow to start, is still up
        yield from again

    try:
        if args.only != "peer":
            comparison.run(ours, workloads)
        # A peer can take minutes to start, which is wasted if there is nothing to compare it with.
        if peer and (args.only or report.by_workload(comparison.records)):
            comparison.run(peer, peer_workloads())
        if again:
            comparison.run(ours, again)
    finally:
        print(f"\n{report.tables(comparison.records)}", flush=True)
    return 0 if comparison.complete else 1


if __name__ == "__main__":
    sys.exit(main())
