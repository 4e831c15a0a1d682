"""Reads one value as it comes, in JSON, Python or Gemma's notation, and gives it out as JSON."""

import json
from collections.abc import Callable

from trunkline.gateway.structure.grammar.quotes import DELIMITED_ENDS, DELIMITER
from trunkline.gateway.structure.stream import Needles, Reading, Stream

Emit = Callable[[str], None]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_AFTER_VALUE = ",)<\n"
_IN_JSON = Needles(*'"{}')
_IN_PYTHON = Needles(*"\"'{}[]", *_AFTER_VALUE, *PYTHON_WORDS)
_IN_STRING = {'"': Needles(*'"\\'), "'": Needles(*"\"'\\")}
_PYTHON_ESCAPES = {"'": "'", "x": "\\u00"}
_IN_DELIMITED = Needles(DELIMITER, *"{}[],", "None")
_AFTER_STRING = Needles(*DELIMITED_ENDS)
_AFTER_KEY, _AFTER_DELIMITED_KEY = Needles(":"), Needles(DELIMITER + ":")


def json_object(stream: Stream, emit: Emit) -> Reading[None]:
    depth = 0
    while True:
        if (found := (yield from stream.until(_IN_JSON, emit))) == '"':
            yield from _string(stream, found, emit)
            continue
        emit(found)
        if (depth := depth + (1 if found == "{" else -1)) <= 0:
            return


def python_value(stream: Stream, emit: Emit) -> Reading[None]:
    """Or one in JSON. The markup after it stays unread."""
    depth = 0
    while True:
        found = yield from stream.until(_IN_PYTHON, emit)
        if found in _IN_STRING:
            yield from _string(stream, found, emit)
        elif depth == 0 and found in _AFTER_VALUE:
            stream.put_back(found)
            return
        else:
            emit(PYTHON_WORDS.get(found, found))
            depth += (found in "[{") - (found in "]}")


def delimited_object(stream: Stream, emit: Emit) -> Reading[None]:
    opened: list[str] = []
    while True:
        found = yield from stream.until(_IN_DELIMITED, emit)
        if found == DELIMITER:
            emit('"')
            end = yield from stream.until(_AFTER_STRING, lambda text: emit(quoted(text)[1:-1]))
            stream.put_back(end[-1])
            emit('"')
            continue
        emit(", " if found == "," else PYTHON_WORDS.get(found, found))
        if found in "]}":
            opened.pop()
            if not opened:
                return
        elif found != "None":
            opened += found.strip(",")
            yield from stream.skip(" ")
            if opened[-1] == "{" and not (yield from stream.sees("}")):
                after = _AFTER_DELIMITED_KEY if (yield from stream.skip(DELIMITER)) else _AFTER_KEY
                emit(quoted((yield from stream.word(after))) + ": ")
                yield from stream.skip(" ")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string(stream: Stream, quote: str, emit: Emit) -> Reading[None]:
    """One whose opening quote has been read."""
    emit('"')
    while (found := (yield from stream.until(_IN_STRING[quote], emit))) != quote:
        letter = (yield from stream.character()) if found == "\\" else found
        emit(_PYTHON_ESCAPES.get(letter, "\\" + letter))
    emit('"')
