"""Checks a value against a schema, in bounded time whatever the schema holds."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import msgspec
import regex

from trunkline.gateway.structure.grammar.patterns import in_python_syntax, read_pattern
from trunkline.gateway.structure.grammar.work import GrammarError, Work
from trunkline.gateway.structure.schema.model import Schema, identity, kind_of

_SEARCH_SECONDS = 0.05
_BASE_STEPS = 100_000
_MAX_UNROLLED = 20_000
_COUNT = re.compile(r"(\)?)\{(\d+)")

Evaluated = set[str | int]  # the properties or items that some keyword spoke for


class _Broken(Exception):
    """Holds the keyword."""


class Checker:
    def __init__(self, work: Work) -> None:
        self._work = work

    def broken(self, schema: Schema, value: Any) -> str | None:
        """The first keyword that `value` breaks."""
        try:
            self._check(schema, value)
        except _Broken as error:
            return str(error)
        return None

    def admit(self, schemas: Iterable[Schema], value: Any) -> bool:
        return all(self.broken(schema, value) is None for schema in schemas)

    def applying(self, schema: Schema, name: str) -> list[Schema]:
        """The subschemas that a property of this name must obey."""
        found = [sub for pattern, sub in schema.patterned.items() if self._finds(pattern, name)]
        if schema.properties and name in schema.properties:
            return [schema.properties[name], *found]
        return found or ([schema.additional] if schema.additional else [])

    def _finds(self, pattern: str, text: str) -> bool:
        started = time.thread_time()
        try:
            # As Python reads `\w` and its like, or as ECMAScript does.
            dialects = (0,) if text.isascii() else (0, regex.ASCII)
            return any(
                searchable(pattern, d).search(text, timeout=_SEARCH_SECONDS) for d in dialects
            )
        except TimeoutError:
            raise GrammarError("has a `pattern` that takes too long to match") from None
        finally:
            self._work.spend(round((time.thread_time() - started) * 1e6))

    def _check(self, schema: Schema, value: Any) -> Evaluated:
        self._work.spend(3)
        kind = kind_of(value)
        _require(kind in schema.kinds, "type")
        _require(schema.values is None or identity(value) in schema.values, "enum")
        evaluated = self._check_logic(schema, value)
        if kind == "object":
            self._check_object(schema, value, evaluated)
        elif kind == "array":
            self._check_array(schema, value, evaluated)
        elif kind == "string":
            _require(len(value) >= schema.length.least, "minLength")
            _require(schema.length.admits(len(value)), "maxLength")
            _require(schema.pattern is None or self._finds(schema.pattern, value), "pattern")
        elif kind in ("integer", "number"):
            _check_number(schema, value)
        return evaluated

    def _check_logic(self, schema: Schema, value: Any) -> Evaluated:
        evaluated: Evaluated = set()
        for part in schema.all_of:
            evaluated |= self._check(part, value)
        for group in schema.any_of:
            passed = list(self._passing(group, value))
            _require(bool(passed), "anyOf")
            evaluated.update(*passed)
        if schema.one_of is not None:
            passed = list(self._passing(schema.one_of, value))
            _require(len(passed) == 1, "oneOf")
            evaluated |= passed[0]
        for negated, keyword, _ in schema.none_of:
            _require(self.broken(negated, value) is not None, keyword)
        return evaluated

    def _passing(self, schemas: list[Schema], value: Any) -> Iterator[Evaluated]:
        for schema in schemas:
            try:
                yield self._check(schema, value)
            except _Broken:
                continue

    def _check_object(self, schema: Schema, value: dict[str, Any], evaluated: Evaluated) -> None:
        self._work.spend(len(value) + len(schema.required))
        _require(all(name in value for name in schema.required), "required")
        _require(len(value) >= schema.property_count.least, "minProperties")
        _require(schema.property_count.admits(len(value)), "maxProperties")
        for name, member in value.items():
            _require(not schema.names or self.admit([schema.names], name), "propertyNames")
            parts = self.applying(schema, name)
            if not parts and name not in evaluated and schema.unevaluated_properties:
                parts = [schema.unevaluated_properties]
            for part in parts:
                self._check(part, member)
                evaluated.add(name)

    def _check_array(self, schema: Schema, value: list[Any], evaluated: Evaluated) -> None:
        self._work.spend(len(value))
        _require(len(value) >= schema.item_count.least, "minItems")
        _require(schema.item_count.admits(len(value)), "maxItems")
        _require(not schema.unique or len(set(map(identity, value))) == len(value), "uniqueItems")
        if schema.contains:
            wanted, span = schema.contains
            found = [index for index, item in enumerate(value) if self.admit([wanted], item)]
            _require(span.admits(len(found)), "contains")
            evaluated.update(found)
        for index, item in enumerate(value):
            part = schema.prefix[index] if index < len(schema.prefix) else schema.items
            if part := part or (None if index in evaluated else schema.unevaluated_items):
                self._check(part, item)
                evaluated.add(index)


def violation(schemas: Iterable[Schema], text: str) -> str | None:
    """Why `text` is not JSON that obeys the schemas, if it is not."""
    checker = Checker(Work(_BASE_STEPS + len(text)))
    try:
        value = msgspec.json.decode(text)
        keyword = next(filter(None, (checker.broken(schema, value) for schema in schemas)), None)
    except msgspec.DecodeError:
        return "it is not JSON"
    except (GrammarError, RecursionError):
        return "checking it takes too long"
    return keyword and f"`{keyword}` does not hold"


@lru_cache(256)
def searchable(pattern: str, flags: int = 0) -> "regex.Pattern[str]":
    """Compiled by `regex`, whose searches, unlike those of `re`, take a time limit."""
    try:
        counts = [(bool(group), int(count) or 1) for group, count in _COUNT.findall(pattern)]
        # It unrolls counted repeats, so nested ones can fill the memory.
        nested = math.prod(count for of_group, count in counts if of_group)
        if nested * sum(n for of_group, n in [*counts, (False, 1)] if not of_group) > _MAX_UNROLLED:
            raise GrammarError("has a `pattern` whose counted repeats are too large")
        return regex.compile(in_python_syntax(pattern), flags)
    except (regex.error, ValueError):
        read_pattern(pattern, Work(_BASE_STEPS))  # says what is wrong, if it can
        raise GrammarError("has a `pattern` that is no regular expression") from None


def _check_number(schema: Schema, value: int | float) -> None:
    _require(all(value > b or (value == b and not open_) for b, open_ in schema.lower), "minimum")
    _require(all(value < b or (value == b and not open_) for b, open_ in schema.upper), "maximum")
    if (step := schema.multiple_of) is not None:  # in decimal, where 19.99 is a multiple of 0.01
        _require(Fraction(repr(value)) % Fraction(repr(step)) == 0, "multipleOf")


def _require(holds: bool, keyword: str) -> None:
    if not holds:
        raise _Broken(keyword)
