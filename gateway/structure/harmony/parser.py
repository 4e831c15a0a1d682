"""Splits an answer in Harmony into reasoning, text and a call, however it is cut into pieces."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from trunkline.gateway.structure.harmony_markup import (
    ANALYSIS,
    CHANNEL,
    CODE,
    END,
    FUNCTIONS,
    MESSAGE,
    NEXT,
    PYTHON,
    START,
    TO,
)
from trunkline.gateway.structure.parser import Calls, Parser
from trunkline.gateway.structure.stream import Exhausted, Needles, Reading
from trunkline.gateway.structure.thinking import Thinking

_HEADER_STARTS = (CHANNEL, TO, START)
_AFTER_HEADER = Needles(MESSAGE)
_AFTER_BODY = Needles(NEXT)
_RECIPIENT = re.compile(rf"{TO}([^\s<]+)")
_BETWEEN = "\n\n"  # two messages of one kind


class HarmonyParser(Parser):
    """An answer without tools, format or budget has no grammar, so it may hold anything."""

    def _read(self, _thinking: Thinking | None) -> Reading[None]:
        stream, layout = self._stream, self._layout
        has_thought = has_text = False
        with suppress(Exhausted):
            while True:
                header = yield from self._read_header()
                addressed = _RECIPIENT.search(header)
                if addressed and layout.calls:
                    yield from self._read_call_to(addressed[1], layout.calls)
                    return
                # A call to a tool that was never offered is not for the user's eyes either.
                self.thinking = bool(addressed) or ANALYSIS in header
                if self.thinking:
                    stream.put_back(_BETWEEN * has_thought)
                    has_thought = yield from self._read_body(self._thought)
                elif layout.free:
                    stream.put_back(_BETWEEN * has_text)
                    has_text = yield from self._read_body(self._text)
                else:
                    self._read_rest()
                    return

    def _read_header(self) -> Reading[str]:
        """Empty if the model has written none."""
        stream = self._stream
        for start in _HEADER_STARTS:
            if (yield from stream.sees(start)):
                return (yield from stream.word(_AFTER_HEADER))
            if start.startswith(stream.text):  # cut off inside it
                raise Exhausted
        return ""

    def _read_body(self, emit: Callable[[str], None]) -> Reading[bool]:
        """Returns whether it had any text."""
        stream = self._stream
        if (yield from stream.skip(NEXT)):
            return False
        try:
            yield from stream.until(_AFTER_BODY, emit)
        except Exhausted:
            if stream.text and not stream.text.startswith(END):
                emit(stream.text)
            raise
        return True

    def _read_call_to(self, recipient: str, calls: Calls) -> Reading[None]:
        self.thinking = False
        name = recipient.removeprefix(FUNCTIONS)
        if recipient != PYTHON:
            yield from self._read_call(calls.form, name, calls.signatures[name])
            return
        self._open_call(calls.form, name)
        self._arguments(f'{{"{CODE}": "')
        stream = self._stream
        while True:  # only the stop token ends the code
            code, stream.text = stream.text, ""
            if code:
                self._arguments(json.dumps(code, ensure_ascii=False)[1:-1])
            if stream.ended:
                break
            yield
        if not self._cut_off:
            self._arguments('"}')
            self.calls += 1
