"""Reads a field in another spelling, like `maxTokens`, which would be ignored as unknown."""

import functools
from typing import Any, NamedTuple

from msgspec import inspect

_SEPARATORS = str.maketrans("", "", " _-")


class _Fields(NamedTuple):
    names: frozenset[str]
    by_letters: dict[str, str]
    nested: tuple[tuple[str, "_Fields"], ...]  # those that hold objects, or lists of them


def respell(value: Any, shape: type) -> None:
    """In place, and only where the right spelling is absent: some clients send both."""
    if fields := _fields_of(shape):
        _respell(value, fields)


def _respell(value: Any, fields: _Fields) -> None:
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                _respell(item, fields)
    elif isinstance(value, dict):
        if not fields.names.issuperset(value):
            for key in sorted(value.keys() - fields.names):
                if (meant := fields.by_letters.get(_letters(key))) and value[key] is not None:
                    value.setdefault(meant, value[key])
        for name, inner in fields.nested:
            if name in value:
                _respell(value[name], inner)


def _letters(name: str) -> str:
    return name.lower().translate(_SEPARATORS)


@functools.cache
def _fields_of(shape: type) -> _Fields | None:
    return _describe(inspect.type_info(shape))


def _describe(kind: inspect.Type) -> _Fields | None:
    match kind:
        case inspect.StructType(fields=fields):
            inner = {field.encode_name: _describe(field.type) for field in fields}
            nested = tuple((name, found) for name, found in inner.items() if found)
            return _Fields(frozenset(inner), {_letters(name): name for name in inner}, nested)
        case inspect.ListType(item_type=item):
            return _describe(item)
        case inspect.UnionType(types=types):
            return next(filter(None, map(_describe, types)), None)
    return None
