"""The Jinja sandbox that chat templates run in, with the extras that they expect."""

import json
import time
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0", "length"})
_PLAIN_STRING_METHODS = frozenset(
    {"replace", "strip", "lstrip", "rstrip", "split", "startswith", "endswith"}
)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks cost more than the rest of a render, so plainly safe cases skip them."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.filters["tojson"] = _to_json
        self.globals.update(
            namespace=_namespace, raise_exception=_raise_exception, strftime_now=time.strftime
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is str and attribute in _PLAIN_STRING_METHODS) or (
            kind is LoopContext and attribute in _LOOP_VALUES
        ):
            return getattr(obj, attribute)
        if kind is _OwnList and attribute in ("append", "pop"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            type(obj) is BuiltinMethodType
            and type(obj.__self__) is str
            and obj.__name__ in _PLAIN_STRING_METHODS
            and not kwargs
        ):
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _OwnList(list[Any]):
    """A copy that only the template holds, and so may change. Kimi's keeps a queue of ids."""


def _namespace(*args: Any, **values: Any) -> Namespace:
    return Namespace(*args, **{k: _OwnList(v) if type(v) is list else v for k, v in values.items()})


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
