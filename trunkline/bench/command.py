"""`trunkline bench`: its flags, and the sweep that they ask for."""

import argparse
import datetime
import importlib.util
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import orjson

from trunkline.bench.client import Json
from trunkline.bench.driver import Target, closed_loop, open_loop
from trunkline.bench.endpoint import Endpoint, Unusable
from trunkline.bench.numbers import count, positive
from trunkline.bench.sweep import Point, Sweep, header
from trunkline.bench.workloads import IMAGES, POOLING, STANDARD, Workload

_USUAL = Workload(1, 1, prompt_tokens=256, max_tokens=128)
_WORKLOADS = STANDARD | IMAGES | POOLING
_PLOT = Path("trunkline-bench.svg")
_PLOT_KINDS = (".pdf", ".png", ".svg")
_BUSY_CLIENT = 0.9  # of a core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, level = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("url", nargs="?", default="http://127.0.0.1:30000/v1", help="Default: %(default)s.")
    add("--model", help="Default: the first that the server lists.")
    add("--api-key", metavar="KEY", help="Default: $OPENAI_API_KEY.")
    level(
        "--concurrency",
        type=count,
        nargs="+",
        default=[1, 4, 16, 64],
        metavar="N",
        help="Clients that each send a request when their last has ended. Default: 1 4 16 64.",
    )
    level("--rate", type=positive, nargs="+", help="Or requests a second, arriving at random.")
    add("--seconds", type=positive, default=10.0, help="Measured at each load. Default: 10.")
    add("--workload", choices=_WORKLOADS, help="The requests of a published benchmark.")
    add("--input-tokens", type=count, metavar="N", help="A prompt's mean length. Default: 256.")
    add("--output-tokens", type=count, metavar="N", help="An answer's mean length. Default: 128.")
    add(
        "--extra-body",
        type=json_object,
        default={},
        metavar="JSON",
        help="Fields for every request. A null removes its field.",
    )
    add(
        "--output",
        type=Path,
        default=Path("trunkline-bench.json"),
        metavar="FILE",
        help="Default: %(default)s.",
    )
    add("--plot", type=Path, metavar="FILE", help=f"SVG, PNG or PDF. Default: {_PLOT}.")
    add("--processes", type=count, default=Target.processes, metavar="N", help="Default: 4.")
    add(
        "--patience",
        type=positive,
        default=Target.patience,
        metavar="SECONDS",
        help="For each load's ramp-up and last answers. Default: 60.",
    )


def json_object(text: str) -> Json:
    if not isinstance(value := orjson.loads(text), dict):
        raise ValueError(text)
    return value


def run(arguments: argparse.Namespace) -> int:
    """The exit status: 1 if a request failed, and 2 if nothing could be measured."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that client processes end too
    try:
        return _sweep(arguments)
    except (Unusable, OSError) as error:
        print(f"trunkline: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _sweep(arguments: argparse.Namespace) -> int:
    plot = _plot_path(arguments.plot)
    for path in filter(None, (arguments.output, plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise Unusable(f"cannot write {path}; name a file in a writable folder")
    key = arguments.api_key or os.environ.get("OPENAI_API_KEY", "")
    endpoint = Endpoint(arguments.url, key.strip())
    model = arguments.model or endpoint.first_model(arguments.patience)
    arguments.workload = arguments.workload or endpoint.usual_workload
    load = _workload(arguments)
    target = endpoint.target(model, load, arguments.extra_body, arguments.patience)
    settings = {
        "workload": arguments.workload,
        "input_tokens": load.prompt_tokens,
        "output_tokens": load.max_tokens,
        "seconds": arguments.seconds,
        "extra_body": arguments.extra_body,
    }
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    sweep = Sweep(url=endpoint.url, model=model, date=date, settings=settings)
    print(f"{model!r} at {endpoint.url}. Times are in milliseconds.")
    print(header("rate" if arguments.rate else "clients", pooled=load.texts > 0), flush=True)
    for point in _points(replace(target, processes=arguments.processes), load, arguments):
        sweep.points.append(point)
        sweep.write(arguments.output)  # at once, so that Ctrl-C loses only the load that it cuts
        print(point.row(), flush=True)
        if point.client_cpu > _BUSY_CLIENT:
            print("The client was the limit; raise --processes.", file=sys.stderr)
        if point.errors:
            print(f"The first error: {point.first_error}", file=sys.stderr)
        if point.errors and not point.requests:
            advice = "For a slow server or a low rate, raise --seconds and --patience."
            print(f"No request was measured, so the sweep ends. {advice}", file=sys.stderr)
            break
    print(f"Wrote {arguments.output}")
    if plot and any(point.requests for point in sweep.points):
        sweep.plot(plot)
        print(f"Wrote {plot}")
    return 1 if any(point.errors for point in sweep.points) else 0


def _plot_path(given: Path | None) -> Path | None:
    if given and given.suffix.lower() not in _PLOT_KINDS:
        raise Unusable(f"--plot must end in one of {', '.join(_PLOT_KINDS)}")
    if importlib.util.find_spec("matplotlib"):
        return given or _PLOT
    if given:
        raise Unusable("--plot needs matplotlib: pip install matplotlib")
    print("There will be no plot, which needs `pip install matplotlib`.", file=sys.stderr)
    return None


def _workload(arguments: argparse.Namespace) -> Workload:
    load = _WORKLOADS.get(arguments.workload, _USUAL)
    return replace(
        load,
        prompt_tokens=arguments.input_tokens or load.prompt_tokens,
        max_tokens=arguments.output_tokens or load.max_tokens,
    )


def _points(target: Target, load: Workload, arguments: argparse.Namespace) -> Iterator[Point]:
    for level in sorted(set(arguments.rate or arguments.concurrency)):
        seed = secrets.token_hex(8)  # new prompts, which no cache holds
        if arguments.rate:
            summary = open_loop(target, load, seed, arguments.seconds, level)
            yield Point.of(summary, None, level, pooled=load.texts > 0)
        else:
            summary = closed_loop(target, replace(load, clients=level), seed, arguments.seconds, 1)
            yield Point.of(summary, level, None, pooled=load.texts > 0)
