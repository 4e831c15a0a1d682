"""The settings in `--help`."""

import argparse
from collections.abc import Sequence
from typing import Any, get_type_hints

from trunkline.flags.given import Shape
from trunkline.flags.names import CONFIG
from trunkline.flags.values import shape, shown_default, value_name
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared


def offer_help(parser: argparse.ArgumentParser, arguments: str, words: Sequence[str]) -> None:
    """Print the help and exit, if asked to. Reading takes more forms than argparse has."""
    if any(word.partition("=")[0].strip() in ("-h", "--help") for word in words):
        parser.usage = f"%(prog)s {arguments} [flags]"
        parser.epilog = (
            "MODEL is a Hugging Face Hub name or a folder. Every setting is also a variable: "
            "--api-key is TRUNKLINE_API_KEY."
        )
        _describe(parser)
        parser.print_help()
        parser.exit()


def _describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(CONFIG, metavar="FILE", help="A YAML file of flags, such as `port: 8000`.")
    sections = {name: parser.add_argument_group(name) for name in get_type_hints(Settings)}
    for item in declared(Settings):
        options: dict[str, Any] = {"metavar": value_name(item)}
        if shape(item) is Shape.SWITCH:
            options = {"action": argparse.BooleanOptionalAction if item.default else "store_true"}
        elif shape(item) is Shape.LIST:
            options["nargs"] = "+"
        default = f" Default: {shown}." if (shown := shown_default(item)) else ""
        text = (item.declaration.help + default).replace("%", "%%")
        sections[item.group].add_argument(
            item.flag, *item.declaration.aliases, help=text, **options
        )
