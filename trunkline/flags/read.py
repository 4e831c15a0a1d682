"""Puts the config file, the variables and the flags together, each winning over those before."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_type_hints

from trunkline.flags.foreign import LIMITED
from trunkline.flags.given import Given, Ignored, UsageError
from trunkline.flags.names import CONFIG
from trunkline.flags.sources import read_common_variables, read_variables
from trunkline.flags.translate import TRANSLATIONS, reconcile
from trunkline.flags.values import parse
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared

_ANY_VALUE = ("--max-logprobs", "--model-impl")  # a release ignored them, so no value is refused


class Reading(NamedTuple):
    settings: Settings
    warnings: list[str]


def read_settings(
    flags: Sequence[Given], environment: Mapping[str, str], defaults: Sequence[Given] = ()
) -> Reading:
    warnings: list[str] = []
    variables = read_variables(environment, flags, warnings)
    merged: dict[str, Given] = {}
    common = read_common_variables(environment, warnings)
    for layer in (defaults, common, *_configs(flags, variables), variables, flags):
        for given in _gathered(layer).values():
            _put(merged, given, extend=False)

    ours = {item.flag: item for item in declared(Settings)}
    chosen: dict[str, Given] = {}
    ignored: list[Ignored] = []
    for given in merged.values():
        for part in _meaning(given, is_ours=given.flag in ours):
            if isinstance(part, Ignored):
                ignored.append(part)
            else:
                _put(chosen, part, extend=True)
    ignored += reconcile(chosen)
    if plain := [one.source for one in ignored if not one.reason]:
        warnings.append("Ignoring what only tunes another server: " + ", ".join(plain))
    warnings += [f"Ignoring {one.source}: {one.reason}" for one in ignored if one.reason]

    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for given in chosen.values():
        item = ours[given.flag]
        try:
            values[item.group][item.name] = parse(item, given)
        except UsageError as error:
            if given.flag not in _ANY_VALUE:
                raise
            warnings.append(f"Ignoring {given.source}: {error}")
    groups = get_type_hints(Settings)
    try:
        settings = Settings(**{name: group(**values[name]) for name, group in groups.items()})
    except ValueError as error:  # a group found that its values clash
        raise UsageError(str(error)) from None
    return Reading(settings, warnings)


def _configs(flags: Sequence[Given], variables: Sequence[Given]) -> Iterator[list[Given]]:
    named = [one for one in flags if one.flag == CONFIG]
    for given in named or [one for one in variables if one.flag == CONFIG]:
        from trunkline.flags.config import read_config  # most starts need no YAML

        yield read_config(str(given.value))


def _gathered(layer: Sequence[Given]) -> dict[str, Given]:
    """Within one source, each mention of a list adds to it."""
    flags: dict[str, Given] = {}
    for given in layer:
        if given.flag != CONFIG:
            _put(flags, given, extend=given.flag != "--served-model-name")
    return flags


def _put(flags: dict[str, Given], given: Given, *, extend: bool) -> None:
    """It goes last, so that of two flags with one meaning the later wins too."""
    old = flags.pop(given.flag, None)
    if old and isinstance(given.value, dict):
        given = replace(given, value=_merged(old.fields, given.value))
    elif old and isinstance(given.value, list) and extend:
        given = replace(given, value=old.texts + given.value)
    flags[given.flag] = given


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {field: _merged(old.get(field), value) for field, value in new.items()}
    return new


def _meaning(given: Given, *, is_ours: bool) -> Iterator[Given | Ignored]:
    if translation := TRANSLATIONS.get(given.flag):
        yield from translation.meaning(given)
    elif is_ours:
        yield given
    elif (rule := LIMITED.get(given.flag)) and given.word not in rule.harmless:
        raise UsageError(f"{given.source} {given.word!r} is not supported: {rule.way_out}")
    else:
        yield Ignored(given.source)
