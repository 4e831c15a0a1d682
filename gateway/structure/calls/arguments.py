"""Reads a call's arguments as they are written, and gives them out as JSON."""

import json
import re
from collections.abc import Callable

from gateway.structure.calls.formats import XML_END, XML_KEY, Arguments
from gateway.structure.calls.signature import Parameter, Signature
from gateway.structure.schema.checker import violation
from gateway.structure.stream import Exhausted, Needles, Reading, Stream

Emit = Callable[[str], None]

_WORDS = {"True": "true", "False": "false", "None": "null"}
_IN_STRING = Needles('"', "\\")
_IN_JSON = Needles('"', "{", "}")
_IN_PYTHON = Needles(*'"{}[],)', *_WORDS)
_AFTER_KEYWORD = Needles("=")
_AFTER_XML_KEY = Needles(XML_KEY[1])
_AFTER_XML_VALUE = Needles(XML_END)
_MAY_BE_CODED = re.compile(r"[\[{].*|[-+.\deE]*|t(r(ue?)?)?|f(a(l(se?)?)?)?|n(u(ll?)?)?", re.DOTALL)


def read_arguments(
    notation: Arguments, stream: Stream, signature: Signature, emit: Emit
) -> Reading[None]:
    match notation:
        case Arguments.JSON:
            return _json(stream, emit)
        case Arguments.KEYWORDS:
            return _keywords(stream, emit)
        case Arguments.XML:
            return _elements(stream, signature, emit)


def _string(stream: Stream, emit: Emit) -> Reading[None]:
    """The rest of a string whose opening quote has been read."""
    while (yield from stream.until(_IN_STRING, emit)) == "\\":
        emit("\\")
        emit((yield from stream.character()))
    emit('"')


def _json(stream: Stream, emit: Emit) -> Reading[None]:
    depth = 0
    while True:
        emit(found := (yield from stream.until(_IN_JSON, emit)))
        if found == '"':
            yield from _string(stream, emit)
        elif (depth := depth + (1 if found == "{" else -1)) <= 0:
            return


def _keywords(stream: Stream, emit: Emit) -> Reading[None]:
    emit("{")
    while not (yield from stream.sees(")")):
        if (yield from stream.skip(", ")):
            emit(", ")
        emit(_key((yield from stream.word(_AFTER_KEYWORD))))
        yield from _python_value(stream, emit)
    emit("}")


def _python_value(stream: Stream, emit: Emit) -> Reading[None]:
    depth = 0
    while True:
        found = yield from stream.until(_IN_PYTHON, emit)
        if depth == 0 and found in ",)":
            stream.put_back(found)
            return
        emit(_WORDS.get(found, found))
        depth += (found in "[{") - (found in "]}")
        if found == '"':
            yield from _string(stream, emit)


def _elements(stream: Stream, signature: Signature, emit: Emit) -> Reading[None]:
    emit("{")
    comma = ""
    while (yield from stream.skip(XML_KEY[0])):
        name = yield from stream.word(_AFTER_XML_KEY)
        emit(comma + _key(name))
        comma = ", "
        parameter = signature.parameters.get(name, signature.extra)
        if parameter.coded and (word := (yield from _python_word(stream, parameter))):
            emit(word)
        elif parameter.bare:
            value = _BareValue(parameter, emit)
            yield from stream.until(_AFTER_XML_VALUE, value.add)
            value.end()
        else:
            yield from stream.until(_AFTER_XML_VALUE, emit)
    if XML_KEY[0].startswith(stream.text):  # cut off where another parameter might have come
        raise Exhausted
    emit("}")


def _python_word(stream: Stream, parameter: Parameter) -> Reading[str | None]:
    """The JSON for a whole value of `True`, `False` or `None`, if the parameter admits it."""
    for word, coded in _WORDS.items():
        if (yield from stream.sees(word + XML_END)) and _admits(parameter, coded):
            yield from stream.skip(word + XML_END)
            return coded
    return None


def _admits(parameter: Parameter, coded: str) -> bool:
    return any(violation(schemas, coded) is None for schemas in parameter.coded)


class _BareValue:
    """A string, unless the whole of it reads as another value that the parameter admits."""

    def __init__(self, parameter: Parameter, emit: Emit) -> None:
        self._parameter = parameter
        self._emit = emit
        self._held: str | None = ""  # None once it is known to be a string

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(_quoted(text)[1:-1])
            return
        self._held += text
        if not (self._parameter.coded and _MAY_BE_CODED.fullmatch(self._held)):
            self._emit(_quoted(self._held)[:-1])
            self._held = None

    def end(self) -> None:
        held = self._held
        if held is None:
            self._emit('"')
        elif _admits(self._parameter, held):
            self._emit(held)
        else:
            self._emit(_quoted(held))


def _key(name: str) -> str:
    return _quoted(name) + ": "


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
