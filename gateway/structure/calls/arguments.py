"""Reads a call's arguments as they are written, and gives them out as JSON."""

import re
from contextlib import suppress

from trunkline.gateway.structure.calls.formats import Arguments, CallFormat, Tagged
from trunkline.gateway.structure.calls.literals import (
    PYTHON_WORDS,
    Emit,
    delimited_object,
    json_object,
    python_value,
    quoted,
)
from trunkline.gateway.structure.calls.signature import Parameter, Signature
from trunkline.gateway.structure.schema.checker import violation
from trunkline.gateway.structure.schema.values import Style
from trunkline.gateway.structure.stream import Exhausted, Needles, Reading, Stream

_AFTER_KEYWORD = Needles("=")
_WORDS = *PYTHON_WORDS, *PYTHON_WORDS.values()
_MAY_BE_CODED = re.compile(r"[\[{].*|[-+.\deE]*", re.DOTALL)


def read_arguments(
    form: CallFormat, stream: Stream, signature: Signature, emit: Emit
) -> Reading[None]:
    match form.arguments:
        case Arguments.OBJECT:
            read = delimited_object if form.style is Style.DELIMITED else json_object
            return read(stream, emit)
        case Arguments.KEYWORDS:
            return _keywords(stream, emit)
        case Tagged() as tagged:
            return _elements(form, tagged, stream, signature, emit)


def _keywords(stream: Stream, emit: Emit) -> Reading[None]:
    emit("{")
    while not (yield from stream.sees(")")):
        if (yield from stream.skip(", ")):
            emit(", ")
        emit(quoted((yield from stream.word(_AFTER_KEYWORD))) + ": ")
        yield from python_value(stream, emit)
    emit("}")


def _elements(
    form: CallFormat, tagged: Tagged, stream: Stream, signature: Signature, emit: Emit
) -> Reading[None]:
    """A value's closing tag counts only before another key or the end, as in the grammar."""
    after_key, end = Needles(tagged.after_key), tagged.after_value
    after_value = Needles(end + tagged.before_key, end + form.after_arguments)
    emit("{")
    yield from stream.skip(tagged.empty)
    comma = ""
    while (yield from stream.skip(tagged.before_key)):
        name = yield from stream.word(after_key)
        emit(comma + quoted(name) + ": ")
        comma = ", "
        parameter = signature.parameters.get(name, signature.extra)
        if tagged.before_string:
            kinds = Needles(tagged.before_string, tagged.before_other)
            kind = yield from stream.until(kinds, emit)
            parameter = Parameter(bare=kind == tagged.before_string)
        if parameter.bare:
            value = _BareValue(parameter, tagged, form.style, emit)
            found = yield from stream.until(after_value, value.add)
            value.end()
        else:
            yield from python_value(stream, emit)
            found = yield from stream.until(after_value, emit)
        stream.put_back(found.removeprefix(end))
    if tagged.before_key.startswith(stream.text):  # cut off where another key might have come
        raise Exhausted
    emit("}")


class _BareValue:
    """A string, unless the whole of it reads as another value that the parameter admits."""

    def __init__(self, parameter: Parameter, tagged: Tagged, style: Style, emit: Emit) -> None:
        self._coded = parameter.coded
        self._python = style is Style.PYTHON
        self._words = PYTHON_WORDS if tagged.python_words else {}
        self._emit = emit
        self._held: str | None = ""  # None once it is known to be a string

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(quoted(text)[1:-1])
            return
        self._held = held = self._held + text
        if not self._coded or not (
            _MAY_BE_CODED.fullmatch(held) or any(word.startswith(held) for word in _WORDS)
        ):
            self._emit(quoted(held)[:-1])
            self._held = None

    def end(self) -> None:
        held = self._held
        if held is None:
            self._emit('"')
            return
        coded = _from_python(held) if self._python else self._words.get(held, held)
        admitted = any(violation(schemas, coded) is None for schemas in self._coded)
        self._emit(coded if admitted else quoted(held))


def _from_python(text: str) -> str:
    """Nothing if the text is not one literal."""
    stream, pieces = Stream(), list[str]()
    stream.text, stream.ended = text + "\n", True
    with suppress(Exhausted):
        next(python_value(stream, pieces.append), None)
    return "".join(pieces) if stream.text == "\n" else ""
