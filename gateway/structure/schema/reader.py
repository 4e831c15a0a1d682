"""Reads a JSON Schema of any draft from 4 on. Keywords that it does not know are annotations."""

import sys
from collections.abc import Hashable
from typing import Any, TypeVar

from trunkline.gateway.structure.grammar.work import GrammarError, Work, located
from trunkline.gateway.structure.schema.model import (
    ANY_COUNT,
    KINDS,
    Bound,
    Negation,
    Schema,
    Span,
    identity,
)
from trunkline.gateway.structure.schema.references import References

MAX_DEPTH = 32  # subschemas inside one another; a `$ref` starts anew
_MAX_COUNT = 2**30
_MAX_PLACE = 200  # characters

T = TypeVar("T")
Source = dict[str, Any]

_TYPES = {kind: frozenset([kind]) for kind in KINDS} | {"number": frozenset(["number", "integer"])}
# Tool definitions drawn from Python signatures use these.
_SYNONYMS = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
_KEYWORDS_OF = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
    | {"unevaluatedItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "required"}
    | {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"},
}
_LOGIC = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"}
_LOGIC |= {"dependencies", "dependentRequired", "dependentSchemas"}
_SCALARS = _KEYWORDS_OF["number"] | _KEYWORDS_OF["string"] | {"format"}
_LEAF = _SCALARS | {"type", "enum", "const", "$ref"}  # these hold no subschemas
_BRANCH = (_LOGIC | _KEYWORDS_OF["array"] | _KEYWORDS_OF["object"] | {"$id"}) - _LEAF


def read_schema(source: Any, work: Work) -> Schema:
    return _Reader(source, work).read()


class _Reader:
    def __init__(self, root: Any, work: Work) -> None:
        self._root = root
        self._work = work
        self._references = References(root, work)
        self._schemas: dict[Hashable, Schema] = {}
        self._unread: list[tuple[Schema, Source, Any, int]] = []
        self._base, self._depth, self._place = root, 0, ""  # of the schema being read

    def read(self) -> Schema:
        root = self._schema(self._root, "schema", "")
        readers = [
            (_LOGIC, self._read_logic),
            (_SCALARS, self._read_scalars),
            (_KEYWORDS_OF["array"], self._read_array),
            (_KEYWORDS_OF["object"], self._read_object),
        ]
        for schema, given, base, depth in self._unread:
            self._base, self._depth = base, depth
            self._work.spend(30 + len(given))
            source = {k: v for k, v in given.items() if v is not None or k == "const"}
            if isinstance(name := source.get("$id"), str) and not name.startswith("#"):
                self._base = given
            self._place = schema.place
            with located(schema.place):
                self._read_values(schema, source)
                for keywords, read in readers:
                    if not keywords.isdisjoint(source):
                        read(schema, source)
        return root

    def _schema(self, source: Any, keyword: str, place: str, depth: int | None = None) -> Schema:
        if isinstance(source, bool):
            return Schema(kinds=KINDS if source else frozenset())
        if not isinstance(source, dict):
            raise GrammarError(f"has a `{keyword}` that is not a schema")
        key: Hashable = id(source)
        if _BRANCH.isdisjoint(source):  # most leaves differ only in their descriptions
            content = repr([item for item in source.items() if item[0] in _LEAF])
            self._work.spend(3 + len(content) // 64)
            key = id(self._base), content
        if key not in self._schemas:
            depth = self._depth + 1 if depth is None else depth
            if depth > MAX_DEPTH:
                raise GrammarError(f"nests schemas more than {MAX_DEPTH} deep")
            self._schemas[key] = schema = Schema(place[-_MAX_PLACE:])
            self._unread.append((schema, source, self._base, depth))
        return self._schemas[key]

    def _one(self, source: Source, keyword: str) -> Schema | None:
        if keyword not in source:
            return None
        return self._schema(source[keyword], keyword, f"{self._place}/{keyword}")

    def _many(self, source: Source, keyword: str) -> list[Schema]:
        listed = enumerate(_get(source, keyword, list, []))
        return [self._schema(v, keyword, f"{self._place}/{keyword}/{k}") for k, v in listed]

    def _named(self, source: Source, keyword: str) -> dict[str, Schema]:
        named = _get(source, keyword, dict, {}).items()
        return {k: self._schema(v, keyword, f"{self._place}/{keyword}/{k}") for k, v in named}

    def _read_values(self, schema: Schema, source: Source) -> None:
        names = source.get("type")
        if names not in (None, "any"):
            schema.kinds = frozenset()
            for name in names if isinstance(names, list) else [names]:
                if (kind := _SYNONYMS.get(str(name), str(name))) not in _TYPES:
                    raise GrammarError(f"has the unknown `type` {str(name)[:40]!r}")
                schema.kinds |= _TYPES[kind]
        for kind, words in _KEYWORDS_OF.items():
            if not words.isdisjoint(source):
                schema.implied |= _TYPES[kind]
        if source.get("enum") is not None:
            self._work.spend(len(_get(source, "enum", list, [])))
            schema.values = {identity(value): value for value in source["enum"]}
        if "const" in source:
            key = identity(source["const"])
            listed = schema.values is None or key in schema.values
            schema.values = {key: source["const"]} if listed else {}

    def _read_logic(self, schema: Schema, source: Source) -> None:
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in source:
                raise GrammarError(f"uses `{keyword}`, which is not supported; use `$ref`")
        if "$ref" in source:
            schema.all_of.append(self._referred(_get(source, "$ref", str, "")))
            schema.only_refers = (_LEAF | _BRANCH) & source.keys() == {"$ref"}
        schema.all_of += self._many(source, "allOf")
        if "anyOf" in source:
            schema.any_of.append(self._many(source, "anyOf"))
        if "oneOf" in source:
            schema.one_of = self._many(source, "oneOf")
        if negated := self._one(source, "not"):
            schema.none_of.append(Negation(negated, "not"))
        if condition := self._one(source, "if"):
            then, otherwise = (self._one(source, word) or Schema() for word in ("then", "else"))
            failed = Schema(all_of=[otherwise], none_of=[Negation(condition, "if")])
            schema.any_of.append([Schema(all_of=[condition, then]), failed])
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, need in _get(source, keyword, dict, {}).items():
                present = Schema(required=(name,))
                if isinstance(need, list):
                    present.required += _names(need, keyword)
                else:
                    present.all_of.append(self._schema(need, keyword, f"{self._place}/{keyword}"))
                absent = Schema(none_of=[Negation(_object_with(name), keyword)])
                schema.any_of.append([absent, Schema(kinds=_TYPES["object"], all_of=[present])])

    def _referred(self, reference: str) -> Schema:
        own_base = self._base
        target, self._base = self._references.resolve(reference, own_base)
        schema = self._schema(target, "$ref", reference.removeprefix("#"), depth=1)
        self._base = own_base
        return schema

    def _read_scalars(self, schema: Schema, source: Source) -> None:
        schema.lower = _bounds(source, "minimum", "exclusiveMinimum")
        schema.upper = _bounds(source, "maximum", "exclusiveMaximum")
        schema.multiple_of = _number(source, "multipleOf")
        if schema.multiple_of is not None and schema.multiple_of <= 0:
            raise GrammarError("has a `multipleOf` that is not above zero")
        schema.length = _span(source, "Length")
        schema.pattern = _get(source, "pattern", str, "") or None
        schema.format = name if isinstance(name := source.get("format"), str) else None

    def _read_array(self, schema: Schema, source: Source) -> None:
        legacy = isinstance(source.get("items"), list)
        schema.prefix = self._many(source, "items" if legacy else "prefixItems")
        schema.items = self._one(source, "additionalItems" if legacy else "items")
        schema.item_count = _span(source, "Items")
        schema.unique = _get(source, "uniqueItems", bool, False)
        if contained := self._one(source, "contains"):
            schema.contains = contained, _span({"minContains": 1, **source}, "Contains")
        schema.unevaluated_items = self._one(source, "unevaluatedItems")

    def _read_object(self, schema: Schema, source: Source) -> None:
        if "properties" in source:
            schema.properties = self._named(source, "properties")
        schema.patterned = self._named(source, "patternProperties")
        schema.additional = self._one(source, "additionalProperties")
        if not isinstance(source.get("required"), bool):  # draft 3's, still seen in tools
            schema.required = _names(_get(source, "required", list, []), "required")
        schema.names = self._one(source, "propertyNames")
        schema.property_count = _span(source, "Properties")
        schema.unevaluated_properties = self._one(source, "unevaluatedProperties")


def _object_with(name: str) -> Schema:
    return Schema(kinds=_TYPES["object"], implied=_TYPES["object"], required=(name,))


def _get(source: Source, keyword: str, kind: type[T], default: T) -> T:
    value = source.get(keyword, default)
    if not isinstance(value, kind):
        raise GrammarError(f"has a `{keyword}` of the wrong type")
    return value


def _names(values: list[Any], keyword: str) -> tuple[str, ...]:
    if not all(isinstance(value, str) for value in values):
        raise GrammarError(f"has a `{keyword}` that lists something other than names")
    return tuple(values)


def _number(source: Source, keyword: str) -> int | float | None:
    value = source.get(keyword)
    if value is not None and (
        type(value) not in (int, float) or not abs(value) <= sys.float_info.max
    ):
        raise GrammarError(f"has a `{keyword}` that is not a number")
    return value


def _bounds(source: Source, inclusive: str, exclusive: str) -> tuple[Bound, ...]:
    if isinstance(source.get(exclusive), bool):  # draft 4
        given = [(_number(source, inclusive), source[exclusive])]
    else:
        given = [(_number(source, inclusive), False), (_number(source, exclusive), True)]
    return tuple(Bound(value, is_open) for value, is_open in given if value is not None)


def _span(source: Source, noun: str) -> Span:
    if f"min{noun}" not in source and f"max{noun}" not in source:
        return ANY_COUNT
    least, most = _number(source, f"min{noun}"), _number(source, f"max{noun}")
    for keyword, count in ((f"min{noun}", least), (f"max{noun}", most)):
        if count is not None and (count < 0 or count != int(count)):
            raise GrammarError(f"has a `{keyword}` that is not a count")
    # No answer is long enough to reach a larger maximum.
    unbounded = most is None or most >= _MAX_COUNT
    return Span(min(int(least or 0), _MAX_COUNT), None if unbounded else int(most or 0))
