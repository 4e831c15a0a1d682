"""Turns a request's bytes into checked values, refusing what is too large or too deep to parse."""

import json
import re
from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import orjson

from trunkline.gateway.api.base.spelling import respell
from trunkline.gateway.errors import ApiError

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 48 * 2**20
MAX_DEPTH = 128
MAX_ITEMS = 1_100_000  # a prompt of 2**20 token ids fits
MAX_KEYS = 250_000  # a key costs the parser far more than a number

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ESCAPES = re.compile(
    rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2})|\\)"
)
_MAX_REPAIRED_BYTES = 2**20
_FIELD = re.compile(r"missing required field `(\w+)`")


def parse_json(body: bytes) -> dict[str, Any]:
    """The JSON object in `body`, whatever its content type says. An empty body is `{}`."""
    if (encoding := json.detect_encoding(body)) != "utf-8":  # a byte-order mark, or UTF-16
        body = _text(body, encoding).encode()
    body = body or b"{}"
    if len(body) > MAX_KEYS or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        _check_structure(body)
    try:
        value = _loads(body)
    except orjson.JSONDecodeError as error:
        near = _text(body, "utf-8")[max(error.pos - 12, 0) : error.pos + 12]
        raise ApiError(f"The request body is not valid JSON: {error}, near {near!r}.") from None
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.")
    return value


def convert(value: Any, shape: type[T], at: str = "") -> T:
    """Check `value` against `shape`, taking `1.0` for `1`. `at` is its path in the body."""
    respell(value, shape)
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `")
        path = at + where.rpartition("$")[2].rstrip("`")
        if missing := _FIELD.search(problem):
            path += f".{missing[1]}"
        path = path.lstrip(".")
        raise ApiError(f"Invalid `{path}`: {problem[:200]}.", param=path) from None


def refuse_unsupported(body: Mapping[str, Any], harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse each field named in `harmless` unless it is null or has one of the values listed."""
    for name in sorted(harmless.keys() & body.keys()):
        if body[name] is not None and body[name] not in harmless[name]:
            raise ApiError(
                f"`{name}` is not supported, and ignoring it would change the result; remove it.",
                param=name,
                code="unsupported_parameter",
            )


def _text(body: bytes, encoding: str) -> str:
    try:
        return body.decode(encoding)
    except UnicodeDecodeError as error:
        raise ApiError(
            f"The request body is not {error.encoding.upper()} text at byte {error.start}. Send "
            "JSON in UTF-8, uncompressed."
        ) from None


def _loads(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg or len(body) > _MAX_REPAIRED_BYTES:
            raise
    # JavaScript clients send half a surrogate pair when they cut a string inside an emoji.
    return orjson.loads(_ESCAPES.sub(lambda m: rb"\ufffd" if m["lone"] else m[0], body))


def _check_structure(body: bytes) -> None:
    """Measure the brackets, commas and colons outside strings, with no Python per byte."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    pieces = marks.replace(b'""', b"").split(b'"', 2 * MAX_ITEMS)
    outside = b"".join(pieces[::2])
    if len(outside) > MAX_ITEMS or outside.count(b":") > MAX_KEYS:
        message = (
            f"The request body has more than {MAX_ITEMS:,} JSON values or {MAX_KEYS:,} keys. "
            "Each key and each bracket counts as a value."
        )
        raise ApiError(message, status=413)
    steps = array("b", outside.translate(_DEPTH_STEPS, b',:"'))
    if max(accumulate(steps), default=0) > MAX_DEPTH:
        raise ApiError(f"The request body is nested more than {MAX_DEPTH} levels deep.")
