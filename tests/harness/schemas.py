"""Seeded random JSON Schemas, and values to try them on."""

from fractions import Fraction

from jsonschema import Draft202012Validator, ValidationError, validators


def _multiple_of(validator, step, value, _schema):
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


# The library divides in binary, where 19.99 is no multiple of 0.01.
Validator = validators.extend(Draft202012Validator, {"multipleOf": _multiple_of})

NAMES = ["a", "b", "ab", "name", "é", "x y"]
PATTERNS = [
    *("^[a-c]{2,4}$", "^a", "b$", r"^\d{2}-\w+$", r'^["\\\n]+$', "^[^a-z]*$", r"^\S\s\D\W$"),
    *("^(ab|c)*$", "^[é-ü日-本]{1,3}$", "^.{3}$", "^(?!a)", r"\bx", "(?i:^ab)"),
]
NUMBERS = [-100, -7, -1.5, -0.001, 0, 0.25, 1, 3, 9.99, 10, 250, 1e6, 2**53 + 1]
LEAVES = [None, True, False, 0, 1, 1.0, -7, 2.5, 12, "", "a", "ab", "abc", 'q"\n', "12", "日本"]


def random_value(rng, depth=2):
    pick = rng.random()
    if depth and pick < 0.3:
        return {name: random_value(rng, depth - 1) for name in _some(rng, NAMES)}
    if depth and pick < 0.5:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice(LEAVES)


def random_schema(rng, kind=None):
    return {**_schema(rng, 3, kind), "$defs": {"leaf": _schema(rng, 0), "tree": _TREE}}


_TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}


def _some(rng, items):
    return rng.sample(items, rng.randrange(4))


def _schema(rng, depth, kind=None):
    def sub(kind=None):
        if kind is None and rng.random() < 0.1:
            return rng.choice([True, False, {"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/tree"}])
        return _schema(rng, depth - 1, kind)

    def branches():
        return [sub(rng.choice([None, kind])) for _ in range(rng.randint(1, 3))]

    def small():
        return rng.randrange(4)

    def number():
        return rng.choice(NUMBERS)

    kinds = ["string", "integer", "number", "boolean", "null"] + ["object", "array"] * 2 * depth
    typed = kind is not None or rng.random() < 0.85
    kind = kind or rng.choice(kinds)
    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    numeric = dict.fromkeys(bounds, (0.25, number))
    numeric["multipleOf"] = 0.25, lambda: rng.choice([2, 3, 7, 10, 0.5, 0.25, 0.1, 1000])
    options = {
        "integer": numeric,
        "number": numeric,
        "string": {
            "minLength": (0.3, small),
            "maxLength": (0.4, lambda: rng.choice([0, 2, 5, 70, 300])),
            "pattern": (0.4, lambda: rng.choice(PATTERNS)),
        },
        "array": {
            "items": (0.8, sub),
            "prefixItems": (0.3, branches),
            "minItems": (0.3, small),
            "maxItems": (0.6, small),
            "uniqueItems": (0.15, lambda: True),
            "contains": (0.05, sub),
            "unevaluatedItems": (0.05, sub),
        },
        "object": {
            "properties": (0.9, lambda: {name: sub() for name in _some(rng, NAMES)}),
            "required": (0.6, lambda: _some(rng, NAMES)),
            "additionalProperties": (0.25, sub),
            "patternProperties": (0.1, lambda: {p: sub() for p in _some(rng, PATTERNS)}),
            "propertyNames": (0.05, lambda: _schema(rng, 0, "string")),
            "minProperties": (0.1, small),
            "maxProperties": (0.1, small),
            "dependentRequired": (0.1, lambda: {rng.choice(NAMES): _some(rng, NAMES)}),
            "dependentSchemas": (0.05, lambda: {rng.choice(NAMES): sub("object")}),
            "unevaluatedProperties": (0.05, sub),
        },
    }.get(kind, {})
    if depth <= 0 and kind in ("object", "array"):
        options = {}
    options["enum"] = 0.08, lambda: [random_value(rng, 1) for _ in range(6)]
    if depth > 0:
        options |= dict.fromkeys(("anyOf", "oneOf", "allOf"), (0.08, branches))
        options |= {"not": (0.05, sub), "if": (0.08, lambda: sub(kind))}
    schema = {word: make() for word, (chance, make) in options.items() if rng.random() < chance}
    if "if" in schema:
        schema |= {"then": sub(kind), "else": sub(kind)}
    if typed:
        schema["type"] = kind if rng.random() < 0.9 else sorted({kind, "null", "string"})
    return schema


_TEXTS = [*(leaf for leaf in LEAVES if isinstance(leaf, str)), "12-a_b", '"\\', "AB", "é日", "a x"]


def random_instance(rng, schema, root, depth=4):
    """A value that has a fair chance to be valid, with its keys in any order."""
    if not isinstance(schema, dict) or not depth:
        return rng.choice(LEAVES)
    if "$ref" in schema:
        return random_instance(rng, root["$defs"][schema["$ref"].split("/")[-1]], root, depth - 1)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    kind = schema.get("type", "object" if "properties" in schema else None)
    match rng.choice(kind) if isinstance(kind, list) else kind:
        case "object":
            declared = schema.get("properties", {})
            names = [name for name in declared if rng.random() < 0.7] + schema.get("required", [])
            names += _some(rng, NAMES) if "additionalProperties" in schema else []
            rng.shuffle(names)
            parts = {name: declared.get(name, schema.get("additionalProperties")) for name in names}
            return {
                name: random_instance(rng, part, root, depth - 1) for name, part in parts.items()
            }
        case "array":
            parts = [*schema.get("prefixItems", []), *[schema.get("items")] * 3][: rng.randrange(5)]
            return [random_instance(rng, part, root, depth - 1) for part in parts]
        case "string":
            return rng.choice(_TEXTS)
        case "integer":
            return int(rng.choice(NUMBERS))
        case "number":
            return rng.choice(NUMBERS[:-1]) * rng.choice([1, 2, 0.5])
    return rng.choice(LEAVES)
