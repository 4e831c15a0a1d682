"""Gathers the flat items or blocks of a dialect into the turns that chat templates expect."""

from typing import Literal

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Message, PastCall

Speaker = Literal["system", "developer", "user", "assistant"]


class Turns:
    """Whatever one speaker says, thinks and calls in a row becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._names: dict[str, str] = {}  # of tools, by call id
        self._speaker: Speaker | None = None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[PastCall] = []

    def say(self, speaker: Speaker, text: str) -> None:
        # Many templates render one system message and drop or refuse a second.
        if {speaker, self._speaker} != {"system", "developer"}:
            self._hand_to(speaker)
        self._texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._hand_to("assistant")
            self._thoughts.append(text)

    def call(self, call: PastCall) -> None:
        self._hand_to("assistant")
        self._calls.append(call)
        self._names[call.id] = call.name

    def answer(self, call_id: str, text: str, field: str) -> None:
        if call_id not in self._names:
            raise ApiError(
                f"`{field}` has a result for the tool call {call_id[:100]!r}, and no such call "
                "comes before it.",
                param=field,
            )
        self.end_turn()
        self._messages.append(Message("tool", text, call_id=call_id, name=self._names[call_id]))

    def end_turn(self) -> None:
        if self._speaker is not None:
            text, thought = "\n".join(self._texts), "\n".join(self._thoughts)
            self._messages.append(Message(self._speaker, text, thought or None, tuple(self._calls)))
        self._speaker, self._texts, self._thoughts, self._calls = None, [], [], []

    def messages(self) -> tuple[Message, ...]:
        self.end_turn()
        return tuple(self._messages)

    def _hand_to(self, speaker: Speaker) -> None:
        if speaker != self._speaker:
            self.end_turn()
            self._speaker = speaker
