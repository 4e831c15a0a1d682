"""A setting's type: the shape of its flag, how help shows it, and how its text is read."""

import math
import re
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from trunkline.flags.foreign import CASELESS, SYNONYMS, UNSET
from trunkline.flags.given import Given, Shape, UsageError
from trunkline.shared.settings.declare import Setting

_WHOLE = re.compile(r"(-?\d{1,20})(?:\.(\d{1,9}))?([kKmMgG]?)")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def shape(item: Setting) -> Shape:
    kind = _required(item.type)
    shapes: dict[Any, Shape] = {bool: Shape.SWITCH, tuple: Shape.LIST, dict: Shape.OBJECT}
    return shapes.get(get_origin(kind) or kind, Shape.ONE)


def value_name(item: Setting) -> str:
    kind = _scalar(item)
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    return {bool: "", int: "N", float: "X", str: "TEXT", dict: "JSON"}[get_origin(kind) or kind]


def shown_default(item: Setting) -> str:
    if item.default is None or item.default is False or item.default in ((), ""):
        return ""
    if item.default is True:
        return "on"
    if isinstance(item.default, tuple):
        return " ".join(map(str, item.default))
    return str(item.default).removesuffix(".0")


def parse(item: Setting, given: Given) -> Any:
    if isinstance(given.value, dict):
        return given.value
    if isinstance(given.value, list):
        return tuple(_parse_one(item, text, given.source) for text in given.value)
    if (item.name, given.word) in UNSET:
        return item.default
    return given.on if shape(item) is Shape.SWITCH else _parse_one(item, given.value, given.source)


def _required(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = (option for option in get_args(annotation) if option is not NoneType)
    return annotation


def _scalar(item: Setting) -> Any:
    kind = _required(item.type)
    return get_args(kind)[0] if shape(item) is Shape.LIST else kind


def _parse_one(item: Setting, text: str, source: str) -> Any:
    kind, rules = _scalar(item), item.declaration

    def refuse(expected: str) -> UsageError:
        return UsageError(
            f"{source} must be {expected}" + ("" if rules.secret else f", not {text[:200]!r}")
        )

    if kind is str:
        if rules.secret and not text.strip():
            raise refuse("set to something, or left out")
        if re.search("[\0\ud800-\udfff]", text):
            raise refuse("valid UTF-8, without NUL")
        return text.lower() if item.name in CASELESS else text
    if get_origin(kind) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(kind)}
        name = text.strip().lower()
        name = SYNONYMS.get((item.name, name), name)
        for spelling in (name, name.replace("-", "_"), name.replace("_", "-")):
            if spelling in choices:
                return choices[spelling]
        raise refuse("one of " + ", ".join(choices))
    try:
        number = _whole(text) if kind is int else float(text)
    except ValueError:
        raise refuse("a whole number" if kind is int else "a number") from None
    if not abs(number) < 2**63 or math.isnan(number):
        raise refuse("a finite number below 2^63")
    if rules.minimum is not None and number < rules.minimum:
        raise refuse(f"at least {rules.minimum}")
    if rules.maximum is not None and number > rules.maximum:
        raise refuse(f"at most {rules.maximum}")
    return number


def _whole(text: str) -> int:
    """Also `2.0`, and vLLM's units: `1.5k` is 1,500 and `32K` is 32,768."""
    match = _WHOLE.fullmatch(text.strip())
    if not match:
        return int(text)
    digits, decimals, unit = match[1], match[2] or "", match[3]
    number, rest = divmod(int(digits + decimals) * _UNITS[unit], 10 ** len(decimals))
    if rest or (len(decimals) == 3 and not unit):  # 32.000 may be thirty-two thousand
        raise ValueError(text)
    return int(number)
