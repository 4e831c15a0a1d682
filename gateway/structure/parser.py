"""Splits an answer's text into reasoning, text and calls, however it is cut into pieces."""

import random
import string
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from trunkline.gateway.events import CallArguments, CallOpened, Content, Text, Thought
from trunkline.gateway.structure.calls.arguments import read_arguments
from trunkline.gateway.structure.calls.formats import CallFormat
from trunkline.gateway.structure.calls.signature import Signature
from trunkline.gateway.structure.schema.checker import violation
from trunkline.gateway.structure.schema.model import Schema
from trunkline.gateway.structure.stream import Exhausted, Needles, Reading, Stream
from trunkline.gateway.structure.thinking import AFTER_THINKING, Thinking

_ID_LETTERS = string.ascii_letters + string.digits


class Calls:
    """The calls that an answer may hold."""

    def __init__(self, form: CallFormat, signatures: dict[str, Signature]) -> None:
        self.form = form
        self.signatures = signatures
        self.triggers = form.triggers(list(signatures))
        self.openings = form.openings(list(signatures))
        self.trigger = Needles(*self.triggers)
        self.after_name = Needles(form.after_name) if form.after_name else Needles("<", "{")


@dataclass(frozen=True)
class Layout:
    """What follows the reasoning."""

    free: bool = True  # free text, with any calls in it; otherwise either calls or formatted text
    calls: Calls | None = None
    unheld: Schema | None = None  # the text's schema, if its grammar does not hold all of it
    calls_only: bool = False
    channels: bool = False  # all of it, and the reasoning, is in Harmony's messages


class Parser:
    """Relies on the grammar for the form of a call, since no call is written without one."""

    def __init__(self, choice: int, thinking: Thinking | None, layout: Layout) -> None:
        self.thinking = thinking is not None and thinking.opened
        self.calls = 0  # complete ones
        self.violation: str | None = None  # how a finished value breaks its schema
        self._choice = choice
        self._layout = layout
        self._stream = Stream()
        self._events: list[Content] = []
        self._value: list[str] | None = None  # the text so far of a value that will be checked
        self._direct = False  # all that is left is text
        self._ending: _Ending | None = None
        self._cut_off = False
        self._reading = self._read(thinking)

    def feed(self, text: str) -> list[Content]:
        if self._direct:
            self._text(text)
        else:
            self._stream.text += text
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def finish(self, cut_off: bool) -> list[Content]:
        self._stream.ended, self._cut_off = True, cut_off
        next(self._reading, None)
        if ending := self._ending:
            self._ending = None
            self._text(ending.rest())
        if self._direct and self._layout.unheld and not cut_off:
            self._check(self._layout.unheld, "The answer breaks its schema")
        return self._events

    def close(self) -> None:
        """A reading that has not ended points back here, and would wait for the collector."""
        self._reading.close()

    def _read(self, thinking: Thinking | None) -> Reading[None]:
        stream, layout = self._stream, self._layout
        with suppress(Exhausted):
            reasoned = thinking is not None and (yield from self._read_thinking(thinking))
            if layout.calls_only or (reasoned and layout.free):
                yield from stream.whitespace()
            elif reasoned:
                yield from stream.skip(AFTER_THINKING)
            if reasoned and layout.free and thinking and thinking.tags.answer:
                yield from self._unwrap(*thinking.tags.answer)
            calls = layout.calls
            expects_calls = layout.free or layout.calls_only
            if calls and (expects_calls or (yield from self._opens_with_call(calls))):
                yield from self._read_text_and_calls(calls)
            else:
                self._read_rest()

    def _unwrap(self, opening: str, closing: str) -> Reading[None]:
        if (yield from self._stream.skip(opening)):
            yield from self._stream.whitespace()
            self._ending = _Ending(closing)

    def _read_rest(self) -> None:
        self._direct = True
        self._value = [] if self._layout.unheld else None
        self._text(self._stream.text)

    def _read_thinking(self, thinking: Thinking) -> Reading[bool]:
        stream = self._stream
        if not thinking.opened:
            space = yield from stream.whitespace()
            if not (yield from stream.skip(thinking.tags.opening)):
                stream.put_back(space)
                return False
        self.thinking = True
        yield from stream.whitespace()
        thought = _Trimmed(self._thought)
        try:
            yield from stream.until(Needles(thinking.tags.closing), thought.add)
        except Exhausted:
            thought.add(stream.text)
            raise
        self.thinking = False
        return True

    def _opens_with_call(self, calls: Calls) -> Reading[bool]:
        for opening in calls.openings:
            if (yield from self._stream.sees(opening)):
                return True
        return False

    def _read_text_and_calls(self, calls: Calls) -> Reading[None]:
        stream, text = self._stream, _Trimmed(self._text)
        while True:
            try:
                trigger = yield from stream.until(calls.trigger, text.add)
            except Exhausted:
                if self._layout.free:
                    text.add(stream.text)
                if not self.calls:
                    self._text(text.held)
                raise
            yield from self._read_section(calls, trigger)
            yield from self._expect(calls.form.joiner.strip())
            space = yield from stream.whitespace()
            text.held = (text.held or space) if text.started else ""

    def _read_section(self, calls: Calls, trigger: str) -> Reading[None]:
        stream, form, tool = self._stream, calls.form, calls.triggers[trigger]
        if tool is not None:
            yield from self._expect(form.after_name[1:])
        elif trigger == form.marker:
            yield from stream.skip(" " * form.padded)
            yield from self._expect(form.opening + form.before_name)
        while True:
            name = tool or (yield from self._read_name(calls))
            yield from self._read_call(form, name, calls.signatures.get(name, Signature()))
            if form.after_arguments:  # and any trailer before it
                yield from stream.word(Needles(form.after_arguments))
            if form.separator is None or (yield from stream.sees(form.closing)):
                yield from self._expect(form.closing)
                return
            yield from self._expect(form.separator + form.before_name)
            tool = None

    def _read_name(self, calls: Calls) -> Reading[str]:
        form, pieces = calls.form, list[str]()
        end = yield from self._stream.until(calls.after_name, pieces.append)
        self._stream.put_back(end.removeprefix(form.after_name))
        name = "".join(pieces)
        return name.rsplit(form.call_id.marker, 1)[0] if form.call_id else name

    def _open_call(self, form: CallFormat, name: str) -> None:
        call_id = form.id_prefix + "".join(random.choices(_ID_LETTERS, k=form.id_length))
        self._events.append(CallOpened(self._choice, self.calls, call_id, name))

    def _read_call(self, form: CallFormat, name: str, signature: Signature) -> Reading[None]:
        self._open_call(form, name)
        self._value = [] if signature.unheld else None
        yield from read_arguments(form, self._stream, signature, self._arguments)
        self.calls += 1
        if signature.unheld:
            self._check(signature.unheld, f"A call of `{name}` breaks the tool's schema")
        self._value = None

    def _expect(self, markup: str) -> Reading[None]:
        stream = self._stream
        if not (yield from stream.skip(markup)) and markup.startswith(stream.text):
            raise Exhausted  # cut off inside it

    def _check(self, schema: Schema, subject: str) -> None:
        if reason := violation((schema,), "".join(self._value or ())):
            self.violation = (
                f"{subject}: {reason}. No grammar can hold that; try again, or simplify the schema."
            )

    def _thought(self, text: str) -> None:
        self._events.append(Thought(self._choice, text))

    def _text(self, text: str) -> None:
        if self._ending:
            text = self._ending.add(text)
        if text:
            self._events.append(Text(self._choice, text))
            if self._value is not None:
                self._value.append(text)

    def _arguments(self, text: str) -> None:
        events = self._events
        if events and isinstance(last := events[-1], CallArguments):
            last.text += text
        else:
            events.append(CallArguments(self._choice, self.calls, text))
        if self._value is not None:
            self._value.append(text)


class _Trimmed:
    """Holds whitespace back until more text follows, since next to a tag it is only markup."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self.held = ""
        self.started = False

    def add(self, text: str) -> None:
        if kept := text.rstrip():
            self._emit(self.held + kept)
            self.held, self.started = text[len(kept) :], True
        else:
            self.held += text


class _Ending:
    """Holds back a tag, with the whitespace around it, for as long as it may end the text."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._held = ""

    def add(self, text: str) -> str:
        text = self._held + text
        head, first, tail = text.rpartition(self._tag[0])
        may_end = self._tag.startswith(first + tail) or (first + tail).rstrip() == self._tag
        passed = (head if first and may_end else text).rstrip()
        self._held = text[len(passed) :]
        return passed

    def rest(self) -> str:
        return "" if self._held.strip() == self._tag else self._held
