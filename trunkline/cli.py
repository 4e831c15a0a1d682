"""The `trunkline` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from setproctitle import setproctitle

from shared.child import StartupError
from shared.logs import configure_logging
from shared.settings import Settings
from shared.settings.declare import declared
from trunkline import commands
from trunkline.flags import UsageError, add_flags, read_settings
from trunkline.foreign import IGNORED_OPTIONS, IGNORED_SWITCHES

_COMMANDS = {
    "serve": (commands.serve, "Serve a model with gateways and workers."),
    "gateway": (commands.gateway, "Run gateways alone, for the workers in --worker-urls."),
    "worker": (commands.worker, "Run workers alone; worker N listens on --host at --port plus N."),
}
_IGNORED = "ignored "  # the prefix of such flags' names in the parsed arguments

log = logging.getLogger(__name__)


def main() -> None:
    try:
        flags = parse_flags(sys.argv[1:])
        if flags["command"] == "keys":
            commands.keys()
            return
        settings = settings_from(flags, os.environ)
    except UsageError as error:
        print(f"trunkline: {error}", file=sys.stderr)
        sys.exit(2)
    os.environ["SPT_NOENV"] = "1"  # a process title must not overwrite /proc/PID/environ
    setproctitle(f"trunkline::{flags['command']}")  # takes any key out of the process list
    configure_logging(settings.server, "trunkline")
    if ignored := [name.removeprefix(_IGNORED) for name in flags if name.startswith(_IGNORED)]:
        log.warning("Ignoring what only tunes another server: %s", " ".join(ignored))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # also as a container's process 1
    try:
        _COMMANDS[flags["command"]][0](settings)
    except StartupError as error:
        log.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:  # before any child ran, as in a download
        sys.exit(130)


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    parsed, unknown = _parser().parse_known_args([_with_dashes(word) for word in arguments])
    if unknown:  # name no value: it may be the key that followed a misspelt flag
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        problem = f"does not support {', '.join(names)}" if names else "got too many arguments"
        raise UsageError(f"{parsed.command} {problem}; see `trunkline {parsed.command} --help`")
    return vars(parsed)


def settings_from(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    if model := flags.get("MODEL"):
        if flags.get("model_path", model) != model:
            raise UsageError("the model is given twice, as MODEL and as --model-path")
        flags = {**flags, "model_path": model}
    settings = read_settings(flags, environment)
    if not settings.model.model_path:
        raise UsageError(f"name a model before the flags: trunkline {flags['command']} MODEL")
    if settings.server.ray_address and flags["command"] != "serve":
        raise UsageError("--ray-address goes with `trunkline serve` only")
    return settings


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("MODEL", nargs="?", help="A Hugging Face Hub name or a folder.")
    add_flags(common)
    ours = {flag for item in declared(Settings) for flag in (item.flag, *item.declaration.aliases)}
    for action, foreign in (("store_true", IGNORED_SWITCHES), ("store", IGNORED_OPTIONS)):
        for flag in set(foreign) - ours:
            hidden = argparse.SUPPRESS
            common.add_argument(
                flag, action=action, dest=_IGNORED + flag, default=hidden, help=hidden
            )

    parser = argparse.ArgumentParser(prog="trunkline", description="An LLM inference server.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        subcommands.add_parser(
            name,
            parents=[common],
            help=summary,
            description=summary,
            usage="%(prog)s MODEL [flags]",
            epilog="Every flag is also a variable: --api-key is TRUNKLINE_API_KEY.",
            allow_abbrev=False,  # a later flag would change what an abbreviation means
        )
    summary = "Print new CURVE keys, for gateways and workers on different machines."
    subcommands.add_parser("keys", help=summary, description=summary)
    return parser


def _with_dashes(word: str) -> str:
    """vLLM also takes `--max_model_len`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
