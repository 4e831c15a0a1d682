"""The benchmarks' JSON schemas, and a validator for just the keywords that they use.

Benchmark hosts are often offline and bare, so `jsonschema` is needed only by the validator's test.
"""

import json
import math
import random
import re

from trunkline.bench.client import BadAnswer, Json
from trunkline.bench.text import common_words

LEAST_ITEMS = 40
TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "boolean": (bool,),
}


def record(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


ORDER = record(
    id={"type": "integer", "minimum": 0, "maximum": 9999},
    status={"enum": ["open", "paid", "shipped", "returned"]},
    code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    urgent={"type": "boolean"},
)
TICKET = record(
    title={"type": "string", "maxLength": 24},
    owner=record(
        name={"type": "string", "pattern": "^[a-z]{2,12}$"},
        age={"type": "integer", "minimum": 18, "maximum": 99},
    ),
    tags={"type": "array", "items": {"enum": ["bug", "docs", "speed"]}, "maxItems": 3},
)


def new_record(rng: random.Random) -> Json:
    """Eight fields whose names, order and bounds no server has seen."""
    words = common_words()
    fields: list[Json] = [
        {"type": "string"},
        {"type": "string", "maxLength": rng.randint(20, 200)},
        {
            "type": "string",
            "pattern": f"^[A-Z]{{3}}-[0-9]{{{rng.randint(2, 6)}}}$",
        },
        {"type": "integer"},
        {"type": "integer", "minimum": 0, "maximum": rng.randint(10, 99999)},
        {"type": "boolean"},
        {"enum": rng.sample(words, 4)},
        {"type": "array", "items": {"type": "string"}, "maxItems": rng.randint(2, 9)},
    ]
    rng.shuffle(fields)
    names = (f"{word}_{rng.choice(words)}" for word in rng.sample(words, len(fields)))
    return record(**dict(zip(names, fields, strict=True)))


def endless(item: Json) -> Json:
    """A list that cannot close within any workload's `max_tokens`."""
    return {"type": "array", "items": item, "minItems": LEAST_ITEMS}


def conforms(value: object, schema: Json) -> bool:
    if "enum" in schema:
        return value in schema["enum"]
    if type(value) not in TYPES[schema["type"]]:
        return False
    match value:
        case dict():
            fields = schema["properties"]
            return value.keys() == fields.keys() and all(
                conforms(item, fields[key]) for key, item in value.items()
            )
        case list():
            fits = schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", math.inf)
            return fits and all(conforms(item, schema["items"]) for item in value)
        case str():
            fits = len(value) <= schema.get("maxLength", math.inf)
            return fits and re.search(schema.get("pattern", ""), value) is not None
        case _:
            return bool(
                schema.get("minimum", -math.inf) <= value <= schema.get("maximum", math.inf)
            )


def check_whole(text: str, schema: Json) -> None:
    try:
        valid = conforms(json.loads(text), schema)
    except json.JSONDecodeError:
        valid = False
    if not valid:
        raise BadAnswer(f"the answer breaks its schema: {text[:200]!r}")


def check_cut_off(text: str, item: Json) -> None:
    """Check the beginning of an `endless` list: every whole item, and the syntax of the rest."""
    rest, items = text.strip(), 0
    while rest.startswith("," if items else "["):
        rest, items = rest[1:].lstrip(), items + 1
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except json.JSONDecodeError as error:
            longest = len(r"\ud83d\ude00")  # of what is an error until it is whole
            cut_short = len(rest) - error.pos < longest and "}" not in rest[error.pos :]
            if cut_short or error.msg.startswith("Unterminated string"):
                return
            break
        if not conforms(value, item):
            break
        rest = rest[end:].lstrip()
        if not rest or (rest == "]" and items >= LEAST_ITEMS):
            return
    raise BadAnswer(f"the answer breaks its schema at {rest[:200]!r}")
