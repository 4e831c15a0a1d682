"""The `trunkline` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from setproctitle import setproctitle

from trunkline import commands
from trunkline.flags.given import Given, UsageError
from trunkline.flags.names import closest
from trunkline.flags.read import Reading, read_settings
from trunkline.flags.sources import read_words
from trunkline.flags.usage import offer_help
from trunkline.shared.child import StartupError
from trunkline.shared.logs import configure_logging
from trunkline.shared.version import release

log = logging.getLogger(__name__)


class _Command(NamedTuple):
    run: Callable[[str, list[str]], int]  # from its name and arguments to the exit status
    summary: str


def main() -> None:
    os.environ["SPT_NOENV"] = "1"  # a process title must not overwrite /proc/PID/environ
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # also as a container's process 1
    try:
        name, words = _choose(sys.argv[1:])
        setproctitle(f"trunkline::{name}")  # takes any key out of the process list
        status = _COMMANDS[name].run(name, words)
    except UsageError as error:
        print(f"trunkline: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:  # before any child ran, as in a download
        status = 130
    except BrokenPipeError:  # as in `trunkline doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)


def launch_settings(
    command: str, words: Sequence[str], environment: Mapping[str, str], *defaults: Given
) -> Reading:
    """What the arguments of `serve`, `gateway` or `worker` come to."""
    reading = read_settings(read_words(words)[1], environment, defaults)
    if not reading.settings.model.model_path:
        raise UsageError(f"name a model before the flags: trunkline {command} MODEL")
    if reading.settings.server.ray_address and command != "serve":
        raise UsageError("--ray-address goes with `trunkline serve` only")
    return reading


def _choose(words: list[str]) -> tuple[str, list[str]]:
    first = words[0].strip().lower() if words else "--help"
    first = {"run-batch": "batch"}.get(first, first)  # vLLM's name
    if first.startswith("--h") and "--help".startswith(first):
        first = "--help"
    if first in _COMMANDS:
        return first, words[1:]
    if first in ("-h", "--help", "--version", "-v"):
        parser = argparse.ArgumentParser("trunkline", description="An LLM inference server.")
        parser.add_argument("-v", "--version", action="version", version=release())
        listed = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, command in _COMMANDS.items():
            listed.add_parser(name, help=command.summary)
        if words:
            parser.parse_args([first])  # prints and exits
        parser.exit(2, parser.format_help())
    if first.startswith("-"):  # `python -m sglang.launch_server` names no command either
        return "serve", words
    meant = closest(first, _COMMANDS)
    hint = f"did you mean `{meant}`?" if meant else "try `trunkline serve MODEL`, or --help"
    raise UsageError(f"there is no command {words[0][:200]!r}; {hint}")


def _launch(name: str, words: list[str]) -> int:
    offer_help(_parser(name), "MODEL", words)
    settings, warnings = launch_settings(name, words, os.environ)
    if name == "serve" and settings.disaggregation.enabled:  # as in SGLang, it cannot answer alone
        name = "worker"
        warnings.append("--disaggregation-mode runs workers alone; add a `trunkline gateway`")
    configure_logging(settings.server, "trunkline")
    for warning in warnings:
        log.warning("%s", warning)
    try:
        if name == "serve":
            commands.serve(settings)
        else:
            (commands.worker if name == "worker" else commands.gateway)(settings)
    except StartupError as error:
        log.error("%s", error)
        return 1
    return 0


def _keys(name: str, words: list[str]) -> int:
    _parser(name).parse_args(words)
    commands.keys()
    return 0


# The tools are imported when they run, so that a server starts without them.


def _batch(name: str, words: list[str]) -> int:
    from trunkline.batch import command

    return command.run(_parser(name), words)


def _bench(name: str, words: list[str]) -> int:
    from trunkline.bench import command

    if words[:1] in (["serve"], ["latency"], ["throughput"]):  # vLLM's, and not a host's name
        raise UsageError(f"there is no `bench {words[0]}`; give a URL, and see `bench --help`")
    command.add_arguments(parser := _parser(name))
    return command.run(parser.parse_args(words))


def _doctor(name: str, words: list[str]) -> int:
    from trunkline.doctor import cards, command

    parser = _parser(name)
    summary = "List the layouts that fit these GPUs, such as 8xH100, and check no machine."
    parser.add_argument("--gpus", metavar="NxCARD", help=summary)
    offer_help(parser, "[MODEL]", words)
    own, words = parser.parse_known_args(words)
    reading = read_settings(read_words(words)[1], os.environ)
    if own.gpus is None:
        return command.run(reading)
    if not reading.settings.model.model_path:
        raise UsageError("--gpus needs a model: trunkline doctor MODEL --gpus 8xH100")
    return command.run(reading, cards.Gpus.parse(own.gpus))


def _parser(name: str) -> argparse.ArgumentParser:
    summary = _COMMANDS[name].summary
    return argparse.ArgumentParser(f"trunkline {name}", description=summary, allow_abbrev=False)


_COMMANDS = {
    "serve": _Command(_launch, "Serve a model with gateways and workers."),
    "gateway": _Command(_launch, "Run gateways alone, for the workers in --worker-urls."),
    "worker": _Command(_launch, "Run workers alone; worker N listens on --host at --port plus N."),
    "keys": _Command(
        _keys, "Print new CURVE keys, for gateways and workers on different machines."
    ),
    "batch": _Command(_batch, "Answer an OpenAI batch file, or go on with an interrupted one."),
    "bench": _Command(_bench, "Load any OpenAI server, and plot latency against throughput."),
    "doctor": _Command(_doctor, "Check this machine, and whether a model fits it."),
}
